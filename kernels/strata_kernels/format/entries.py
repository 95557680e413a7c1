"""What a manifest holds: kernels, their variants, CUDA libraries, and what was left out.

A row's `kind` is the name of one of `runtime.kinds`.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any

from strata_kernels.format.signature import Constants, Json, Signature, canonical, without_hints
from strata_matrix.tuples import NamedTuple


class LaunchOptions(NamedTuple):
    """Triton's launch options that we support. A file that leaves one out means the value here."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False
    debug: bool = False
    sanitize_overflow: bool = True

    def on(self, features: frozenset[str]) -> LaunchOptions:
        """What an arch with these features is compiled for and launched with."""
        return self._replace(
            num_ctas=self.num_ctas if "clusters" in features else 1,
            launch_pdl=self.launch_pdl and "dependent-launch" in features,
        )


OPTIONS: Constants = LaunchOptions._field_defaults
# What a launch of a CUDA kernel may set, up to the figures that it was built for.
LAUNCH_SIZES = ("block", "shared")
# A kernel's parameter may have an option's name. Where their values differ, the option is named as in `$num_warps`.
APART = "$"
WITHOUT = "without-"  # in a variant's lowerings, it starts the name of one that was switched off


def options_in(values: Constants) -> Constants:
    """The launch options among a call's or a config's values."""
    found = {name: values[name] for name in OPTIONS if name in values}
    return found | {name: values[APART + name] for name in OPTIONS if APART + name in values}


def label(name: str, values: Constants) -> str:
    """`matmul[T=fp16, TRANSPOSE=False]`"""
    return f"{name}[{show_values(values)}]" if values else name


def show_values(values: Constants) -> str:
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


def tuning_id(kernel: str, constants: Constants, signature: Signature, key: Constants) -> str:
    """Names the launches that share a best config. Hints and descriptors' blocks don't count."""
    types = re.sub(r"\[[\d,]*\]>", ">", canonical({name: without_hints(spec) for name, spec in signature.items()}))
    return hashlib.sha256(canonical([kernel, constants, types, key]).encode()).hexdigest()[:16]


class AppliedLowering(NamedTuple):
    """Something that was rewritten for an arch."""

    name: str
    effect: str  # on results
    bound: float  # how far a float output may differ from the unlowered kernel's, over its largest magnitude


class TileOverride(NamedTuple):
    """What strata.toml has an image built with, in place of its caller's values."""

    config: dict[str, int]
    grid: list[str]  # those of the constants that the caller's grid must follow


class KernelEntry(NamedTuple):
    kind: str
    name: str
    function: str
    parameters: list[str]
    constexprs: list[str]
    selectors: list[str]  # the constexprs that a caller gives; the others come from the config
    untyped: list[str]  # scalars whose type follows their value
    defaults: Constants
    left_out: str | None  # why the whole kernel is absent from this cell
    unread: tuple[str, ...] = ()  # selectors that its code never reads, so that any value will do

    def selecting(self, constants: Constants) -> Constants:
        """Those that tell its variants apart."""
        return {name: value for name, value in constants.items() if name not in self.unread}


class Variant(NamedTuple):
    kind: str
    kernel: str
    label: str
    signature: Signature
    constants: Constants
    config: Constants  # tile sizes and launch options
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
    descriptors: list[Json]  # Triton's own words on how to encode each descriptor for TMA, from sm90 up
    # The rest is for a Triton kernel.
    ir: str = ""  # a hash of what Triton's front end gave
    checked: str | None = None  # why the identity proves nothing here, so that the IR is compared at the first launch
    environment: tuple[tuple[str, str], ...] = ()  # Triton's settings that were not at their defaults
    lowerings: tuple[AppliedLowering, ...] = ()
    override: TileOverride | None = None
    descriptor_flags: int = 2  # how many follow a descriptor's geometry where there is no TMA

    @property
    def meta(self) -> Constants:
        """All that it was built with, which is what a grid function may read."""
        return OPTIONS | self.constants | self.config

    @property
    def options(self) -> LaunchOptions:
        """As its caller gives them."""
        return LaunchOptions._make(options_in(self.meta).values())

    @property
    def without(self) -> str:
        """The optional lowering that it was built without, for a card that may be faster so."""
        return next((each.name.removeprefix(WITHOUT) for each in self.lowerings if each.name.startswith(WITHOUT)), "")


class LeftOut(NamedTuple):
    kind: str
    kernel: str
    label: str
    signature: Signature
    constants: Constants
    reason: str


class Library(NamedTuple):
    kind: str
    name: str
    label: str
    defines: Constants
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
    attached: tuple[tuple[str, str], ...] = ()  # further files that its kind reads, with their hashes
    # The rest is for an extension.
    loader: str = ""  # "import" for a declared one, and "torch" or "tvm-ffi" for one whose call was recorded
    call: str = ""  # a hash of that call's arguments
    sources: str = ""  # a hash of the files that it names, and of all that they may include
    names: tuple[str, ...] = ()  # further headers that `sources` covers
    digests: tuple[tuple[str, str], ...] = ()  # each of those files, to say which was edited
    torch: str = ""  # the release that it was built against, if it calls torch at all
    torch_commit: str = ""  # set if only that very release will do, and not later ones
    takes_cuda_types: bool = False  # torch hands it structs or handles that differ between CUDA majors
    python: str = ""  # "3.12", or "3.12+" for the stable ABI
    tvm_ffi: str = ""
    is_module: bool = False  # otherwise loading it only registers its ops
    system: tuple[str, ...] = ()  # the names by which the toolchain's headers are included; release 0.2.0 has none


class KernelBlock(NamedTuple):
    """The largest block that a library's kernel can be launched with."""

    file: str  # the library's
    kernel: str
    registers: int
    largest: int
    declared: int  # by `__launch_bounds__`, or 0


class InductorEntry(NamedTuple):
    """What torch.compile needs beside its kernels."""

    kind: str
    part: str  # "torch" for the release, "card" for one that was recorded, or "graph"
    name: str  # the release, `card/SM count`, or torch's key
    file: str = ""  # the cache entry, compressed
    sha256: str = ""


Row = KernelEntry | Variant | LeftOut | Library | KernelBlock | InductorEntry
