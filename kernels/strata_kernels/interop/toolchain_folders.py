"""Recognises the include folders of CUDA, torch, Python and the C library. The build has its own of each."""

import glob
import os
import re

_C_LIBRARY = re.compile(r"(.*/sysroot)?/usr/include(/\w+-linux-gnu)?")
_NVIDIA_WHEEL = re.compile(r"-packages/nvidia/(cu(?!tlass)[a-z0-9_]+|nvtx)/include")
_CUDA = re.compile(r"(.*)/include(/cccl|/crt)?")
_TORCH = re.compile(r"(.*?)/include(/torch/csrc/api/include)?")
_PYTHON = re.compile(r".*/include/python3\.\d+[a-z]*")


def is_c_librarys(folder: str) -> bool:
    """The compiler searches such a folder last, even if a flag names it."""
    return bool(_C_LIBRARY.fullmatch(os.path.realpath(folder)))


def is_cudas(folder: str) -> bool:
    if _NVIDIA_WHEEL.search(folder):
        return True
    if (cuda := _CUDA.fullmatch(os.path.realpath(folder))) and _holds(cuda[1], "include/cuda_runtime_api.h"):
        return _holds(cuda[1], "bin/nvcc") or _holds(cuda[1], "lib*/libcudart.so*")
    return False


def is_toolchains(folder: str) -> bool:
    """A header's name proves nothing, since a program may wrap any. The folder must lie in an installation."""
    real = os.path.realpath(folder)
    if is_c_librarys(real) or is_cudas(folder):
        return True
    if (torch := _TORCH.fullmatch(real)) and _holds(torch[1], "include/torch/extension.h"):
        return _holds(torch[1], "lib/libc10.so")
    return bool(_PYTHON.fullmatch(real)) and _holds(real, "Python.h") and _holds(real, "patchlevel.h")


def _holds(folder: str, pattern: str) -> bool:
    return bool(glob.glob(f"{glob.escape(folder)}/{pattern}"))
