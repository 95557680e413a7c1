"""Lets the launcher take the fake GPU's tensors, and knows the storages that a kernel may reach."""

import ctypes
import threading
import weakref
from typing import Any

from strata_kernels.interop.patches import Patches

_CAPSULE = b"dlpack_exchange_api"
_DLPACK_CUDA = 2
_TABLE = ctypes.c_void_p * 7  # of DLPack's exchange API
_VIEW_SLOT = 5


class _View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device", ctypes.c_int32))


_VIEW = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_View))
_STREAM = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_uint64))


class Storages:
    """A kernel gets an address from the launcher, or from a program that has called `data_ptr`."""

    def __init__(self) -> None:
        self.patches = Patches()
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def extents(self) -> list[tuple[int, int]]:
        """The start and the size of each one that is alive."""
        with self._lock:
            return [(self._address_of(storage), storage.nbytes()) for storage in self._known.values()]

    def watch(self, torch: Any) -> None:
        self._torch = torch
        self._address_of = torch.UntypedStorage.data_ptr
        for owner in (torch.Tensor, torch.UntypedStorage):
            self.patches.wrap(owner, "data_ptr", self._address)
        if capsule := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None):
            self.patches.set(torch.Tensor, "__dlpack_c_exchange_api__", self._exchange_like(capsule))

    def _address(self, original: Any, holder: Any) -> int:
        if address := original(holder):
            self._note(holder)
        return int(address)

    def _note(self, holder: Any) -> None:
        with self._torch._C.DisableTorchFunction():
            storage = holder.untyped_storage() if isinstance(holder, self._torch.Tensor) else holder
        with self._lock:
            self._known[id(storage)] = storage

    def _exchange_like(self, capsule: Any) -> Any:
        """torch's own table, with a tensor of the fake GPU's on GPU 0 and its default stream."""
        opened = ctypes.PYFUNCTYPE(ctypes.POINTER(_TABLE), ctypes.py_object, ctypes.c_char_p)
        own = opened(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _CAPSULE)[0]
        own_view = _VIEW(own[_VIEW_SLOT])

        def view(tensor: Any, out: Any) -> int:
            try:
                own_view(tensor, out)
            except Exception:  # the launcher then asks Python
                return -1
            if tensor.is_cuda:
                self._note(tensor)
                out[0].device_type = _DLPACK_CUDA
                out[0].device = 0
            return 0

        def stream(device_type: int, device: int, out: Any) -> int:
            out[0] = 0
            return 0

        self._callbacks = _VIEW(view), _STREAM(stream)
        self._table = _TABLE(*own[:_VIEW_SLOT], *(ctypes.cast(each, ctypes.c_void_p) for each in self._callbacks))
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(self._table, _CAPSULE, None)
