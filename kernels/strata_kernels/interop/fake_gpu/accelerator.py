"""Convinces torch's C++ side that it has a CUDA device, as far as tracing needs one. Python has no switch for this."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch

_Method = ctypes.CFUNCTYPE(ctypes.c_ssize_t)  # a virtual one that ignores its arguments
_NO = _Method(lambda: 0)
_YES = _Method(lambda: 1)
_Pointer = ctypes.c_void_p
_MOST_METHODS = 64
_TYPE_INFO = 2  # the slots of a virtual table that come before its first method
# In at::AcceleratorHooksInterface, after its two destructors.
_IS_BUILT = 2
_HAS_PRIMARY_CONTEXT = 4
_guard = _Pointer()  # the whole of a guard object: the address of its virtual table


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"lib{name}.so"))


def lend_device_guard() -> None:
    """A fake CUDA tensor needs one. torch has a fake guard, which it installs in place of one that has no devices."""
    if not hasattr(torch._C, "_ensureCUDADeviceGuardSet"):  # before torch 2.9
        return
    cuda = int(torch._C._autograd.DeviceType.CUDA)
    guards = (_Pointer * (cuda + 1)).in_dll(_library("c10"), "_ZN3c104impl26device_guard_impl_registryE")
    has_no_devices = (_Method * _MOST_METHODS)(*[_NO] * _MOST_METHODS)
    _guard.value = ctypes.addressof(has_no_devices)
    guards[cuda] = ctypes.addressof(_guard)
    torch._C._ensureCUDADeviceGuardSet()
    # Some releases free theirs when this thread ends. It has no fields, so ours can take its place.
    _guard.value = _Pointer.from_address(guards[cuda] or 0).value
    guards[cuda] = ctypes.addressof(_guard)


@contextlib.contextmanager
def cuda_as_accelerator() -> Iterator[None]:
    """Autograd's engine orders even fake tensors by their streams. It then takes those from the guard."""
    hooks = _library("torch_cpu")._ZN2at6detail12getCUDAHooksEv
    hooks.restype = ctypes.POINTER(_Pointer)
    table = hooks().contents
    own = table.value
    offset = _TYPE_INFO * ctypes.sizeof(_Pointer)
    methods = (_Pointer * (_TYPE_INFO + _MOST_METHODS)).from_buffer_copy(
        ctypes.string_at(own - offset, offset + _MOST_METHODS * ctypes.sizeof(_Pointer))
    )
    methods[_TYPE_INFO + _IS_BUILT] = ctypes.cast(_YES, _Pointer)
    methods[_TYPE_INFO + _HAS_PRIMARY_CONTEXT] = ctypes.cast(_NO, _Pointer)
    table.value = ctypes.addressof(methods) + offset
    try:
        yield
    finally:
        table.value = own
