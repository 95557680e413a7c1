"""What a manifest holds: kernels, their variants, CUDA libraries, and what was left out."""

from __future__ import annotations

import hashlib
import re
from typing import TYPE_CHECKING, Any

from strata_kernels.format.signature import Spec, canonical, without_hints
from strata_matrix.tuples import NamedTuple

if TYPE_CHECKING:
    from strata_kernels.format.other_entries import InductorEntry as InductorEntry
    from strata_kernels.format.other_entries import KernelBlock as KernelBlock
    from strata_kernels.format.other_entries import LeftOut as LeftOut
    from strata_kernels.format.other_entries import Library as Library

# Triton's launch options that we support, with the values that they have when a call leaves them out.
OPTIONS: dict[str, Any] = {
    "num_warps": 4,
    "num_stages": 3,
    "num_ctas": 1,
    "maxnreg": None,
    "enable_fp_fusion": True,
    "enable_reflect_ftz": True,
    "launch_pdl": False,
    "launch_cooperative_grid": False,
    "debug": False,
    "sanitize_overflow": True,
}
# What a launch of a CUDA kernel may set, up to the figures that it was built for.
LAUNCH_SIZES = ("block", "shared")
# A kernel's parameter may have an option's name. Where their values differ, the option is named as in `$num_warps`.
APART = "$"


def options_in(settings: dict[str, Any]) -> dict[str, Any]:
    """The launch options among a call's or a config's values."""
    found = {name: settings[name] for name in OPTIONS if name in settings}
    return found | {name: settings[APART + name] for name in OPTIONS if APART + name in settings}


def label(name: str, values: dict[str, Any]) -> str:
    """`matmul[T=fp16, TRANSPOSE=False]`"""
    return f"{name}[{show_values(values)}]" if values else name


def show_values(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={show(value)}" for name, value in values.items())


def show(encoded: Any) -> str:
    if isinstance(encoded, list):
        return f"({', '.join(map(show, encoded))})"
    if isinstance(encoded, dict) and "fields" in encoded:
        return f"{encoded['dataclass'].rpartition(':')[2]}({show_values(encoded['fields'])})"
    return "".join(map(show, encoded.values())) if isinstance(encoded, dict) else str(encoded)


def same(left: Any, right: Any) -> bool:
    """Equal as constants, which 1 and True are not."""
    if type(left) is not type(right):
        return False
    return canonical(left) == canonical(right) if isinstance(left, list | dict | float) else bool(left == right)


def tuning_id(kernel: str, constants: dict[str, Any], signature: dict[str, Spec], key: dict[str, Any]) -> str:
    """Names the launches that share a best config. Hints and descriptors' blocks don't count."""
    types = re.sub(r"\[[\d,]*\]>", ">", canonical({name: without_hints(spec) for name, spec in signature.items()}))
    return hashlib.sha256(canonical([kernel, constants, types, key]).encode()).hexdigest()[:16]


class KernelEntry(NamedTuple):
    name: str
    function: str
    parameters: list[str]
    constexprs: list[str]
    selectors: list[str]  # the constexprs that a caller gives; the others come from the config
    untyped: list[str]  # scalars whose type follows their value
    defaults: dict[str, Any]
    left_out: str | None  # why the whole kernel is absent from this cell


class Variant(NamedTuple):
    kernel: str
    label: str
    signature: dict[str, Spec]
    constants: dict[str, Any]
    config: dict[str, Any]  # tile sizes and launch options
    general: bool
    tuned_for: list[str]  # the launches, by tuning id, for which this config was the fastest
    source: str  # the kernel's identity: a hash of its source, its helpers and its global constants
    entry: str
    cubin: str
    sha256: str
    ptx: str
    ptx_sha256: str
    target: str
    compiler: str
    driver_floor: str
    ptx_driver_floor: str
    threads: int
    shared: int
    static_shared: int
    tensor_memory: int
    registers: int
    spills: int
    tensor_cores: bool
    hidden_parameters: int
    scratch: list[int]  # bytes of global scratch for each block, and their alignment
    descriptors: list[dict[str, Any]]  # how to encode each descriptor for TMA, from sm90 up
    # The rest came with format 2.
    ir: str = ""  # a hash of what Triton's front end gave
    checked: str | None = None  # why the identity proves nothing here, so that the IR is compared at the first launch
    environment: tuple[tuple[str, str], ...] = ()  # Triton's settings that were not at their defaults
    lowerings: tuple[dict[str, Any], ...] = ()  # what was rewritten for this arch: a name, an effect and a bound each
    descriptor_flags: int = 2  # how many follow a descriptor's geometry where there is no TMA

    @property
    def is_cuda(self) -> bool:
        """Whether it is a `__global__` function. Its config then gives its block's three sizes."""
        return self.compiler.startswith("nvcc")

    @property
    def settings(self) -> dict[str, Any]:
        return OPTIONS | self.constants | self.config

    @property
    def options(self) -> dict[str, Any]:
        return options_in(self.settings)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Defining these would add a tenth to start-up."""
        if name not in ("InductorEntry", "KernelBlock", "LeftOut", "Library"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from strata_kernels.format import other_entries

        return getattr(other_entries, name)
