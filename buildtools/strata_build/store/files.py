"""Writing a file so that it is either whole or as it was."""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

_PARTIAL_FILES = f".{'[0-9a-f]' * 32}.partial"
_ABANDONED_AFTER_SECONDS = 3600


def write_atomically(files: Mapping[Path, bytes], *, durable: bool = True) -> None:
    """No file is replaced until all of them have been written. They then appear in the order given.

    A file with its own checksum need not be `durable`: its reader notices what a power cut did.
    """
    partial = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in files}
    try:
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with partial[path].open("wb") as file:
                    file.write(data)
                    file.flush()
                    if durable:
                        os.fsync(file)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        for path in files:
            os.replace(partial[path], path)
    finally:
        for leftover in filter(os.path.lexists, partial.values()):
            leftover.unlink()


def remove_abandoned(folder: Path) -> None:
    """Deletes what killed builds were writing. A recent file may belong to a build that still runs."""
    for path in folder.glob(_PARTIAL_FILES):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                path.unlink()


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """For reading and rewriting a file in it. Locking the folder leaves no lock file among the user's."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
