"""The CUDA driver's view of this machine. Nothing here creates a context."""

from __future__ import annotations

import functools
import sys
from typing import Any

from strata_kernels.errors import DriverError
from strata_matrix import Arch, Version, arch_for
from strata_matrix.tuples import NamedTuple

# CUdevice_attribute
_SM_COUNT = 16
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_SHARED_OPT_IN = 97

simulators: list[object] = []  # one that has taken the driver's place in this process


class Device(NamedTuple):
    ordinal: int  # in CUDA's order, which is not always nvidia-smi's
    name: str
    number: int  # 75 for sm75
    sm_count: int
    reported_shared: int
    is_simulated: bool = False

    @classmethod
    def typical(cls, arch: Arch, sm_count: int | None = None) -> Device:
        """A common card of this arch, to answer for one that is not in the machine."""
        return cls(0, arch.card, arch.number, sm_count or arch.sm_count, arch.shared_limit)

    @property
    def shared_limit(self) -> int:
        """Bytes of shared memory that a launch really gets: a P100's driver reports more than it allows."""
        arch = arch_for(self.number)
        return min(arch.shared_limit, self.reported_shared) if arch else self.reported_shared

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name}, sm{self.number})"


def cudart_name(major: int) -> str:
    return f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"


def driver_version() -> Version:
    """The CUDA version that the driver supports. Raises DriverError if there is no driver."""
    from strata_kernels import _launcher

    major, rest = divmod(_launcher.driver_version(), 1000)
    return Version(major, rest // 10)


@functools.cache
def device(ordinal: int) -> Device:
    from strata_kernels import _launcher

    count = _launcher.device_count()
    if not 0 <= ordinal < count:
        raise DriverError(f"There is no GPU {ordinal}: CUDA sees {count}. Check CUDA_VISIBLE_DEVICES.")
    major, minor, sm_count, shared = (
        _launcher.device_attribute(ordinal, attribute)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SM_COUNT, _SHARED_OPT_IN)
    )
    return Device(ordinal, _launcher.device_name(ordinal), major * 10 + minor, sm_count, shared, bool(simulators))


def devices() -> tuple[Device, ...]:
    """Every visible GPU. Raises DriverError, with the cause, if there is no driver or no GPU."""
    from strata_kernels import _launcher

    return tuple(map(device, range(_launcher.device_count())))


def native_archs() -> list[int]:
    """The arch numbers of this machine's GPUs, for `parse_archs`."""
    try:
        return [gpu.number for gpu in devices()]
    except (DriverError, ImportError):
        return []


def device_ordinal(which: object = None) -> int:
    """The ordinal of an int, a `torch.device` or "cuda:1". None and a bare "cuda" mean the current device."""
    if isinstance(which, int):
        return which
    kind, _, ordinal = str(which or "cuda").partition(":")
    if kind != "cuda" or not (ordinal or "0").isdecimal():
        raise DriverError(f"{which!r} is not a CUDA device. Pass an index, 'cuda:0' or a torch.device on a GPU.")
    if ordinal:
        return int(ordinal)
    if (current := torch_device()) is not None:
        return current
    from strata_kernels import _launcher

    return _launcher.current_device()


def torch_device() -> int | None:
    """torch's current device, if torch has started CUDA."""
    torch = _running_torch()
    return int(torch.cuda.current_device()) if torch else None


def current_stream(ordinal: int) -> int:
    """The caller's stream, for tensors that don't tell it through DLPack's exchange API."""
    torch = _running_torch()
    return int(torch._C._cuda_getCurrentRawStream(ordinal)) if torch else 0


def _running_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None
