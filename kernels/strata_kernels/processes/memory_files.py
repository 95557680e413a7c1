"""Files for compilers that insist on one. They need no writable disk, and a killed process leaves none behind."""

import ctypes
import os
from typing import BinaryIO

_CLOSE_ON_EXEC = 1


def memory_file(data: bytes = b"") -> BinaryIO:
    # Some builds of Python lack os.memfd_create, though their C library has it.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"strata", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    file = open(descriptor, "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def path_of(file: BinaryIO) -> str:
    """It holds in this process, and in a child that is given the file."""
    return f"/proc/self/fd/{file.fileno()}"
