"""The rows that a Triton launch never reads. Import them from `entries`, which defines them only when it is asked."""

from typing import Any, NamedTuple

from strata_kernels.format.signature import Spec


class LeftOut(NamedTuple):
    kernel: str
    label: str
    signature: dict[str, Spec]
    constants: dict[str, Any]
    reason: str


class Library(NamedTuple):
    name: str
    label: str
    defines: dict[str, Any]
    left_out: str | None = None
    file: str = ""
    sha256: str = ""
    target: str = ""
    compiler: str = ""
    driver_floor: str = ""
    ptx_driver_floor: str = ""
    cudart_floor: str = ""
    needed: tuple[str, ...] = ()  # sonames, beyond the C library's own
    packaged: tuple[tuple[str, str], ...] = ()  # needed libraries that a Python package holds: (package, path)
    # The largest over its kernels. Dynamic shared memory is asked for at launch, and cannot be seen.
    static_shared: int = 0
    registers: int = 0
    spills: int = 0
    tensor_cores: bool = False


class InductorEntry(NamedTuple):
    """What torch.compile needs beside its kernels."""

    kind: str  # "torch" for the release, "card" for one that was recorded, or a kind of torch's cache entries
    name: str  # the release, `card/SM count`, or torch's key
    file: str = ""  # the cache entry, compressed
    sha256: str = ""
