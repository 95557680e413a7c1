"""Lists the lowerings, and chooses a kernel's. Each rewrites what a card lacks, or a compiler gets wrong."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from strata_kernels.format.entries import Variant
from strata_kernels.lowering.descriptors import PLAIN_DESCRIPTORS
from strata_kernels.lowering.dots.fp8 import FP8
from strata_kernels.lowering.dots.held_operands import HELD_OPERANDS
from strata_kernels.lowering.dots.integers import DP4A_PRODUCTS, INT8_PRODUCTS
from strata_kernels.lowering.dots.microscaled import MICROSCALED_PRODUCTS, UNPACKED_PRODUCTS
from strata_kernels.lowering.dots.pieces import PRODUCTS_IN_PIECES
from strata_kernels.lowering.dots.scaled.choosing import SCALED_PRODUCTS
from strata_kernels.lowering.dots.smallest_scales import SMALLEST_SCALES
from strata_kernels.lowering.dots.turing import TURING_PRODUCTS
from strata_kernels.lowering.dots.volta import VOLTA_PRODUCTS
from strata_kernels.lowering.dots.wide_sums import WIDE_SUMS
from strata_kernels.lowering.interface import LoweredPtx, RefusedError
from strata_kernels.lowering.model import Lowering, Task, UnknownFormError, apply
from strata_kernels.lowering.packed_tiles import PACKED_TILES
from strata_kernels.lowering.prefetch import PREFETCH
from strata_kernels.lowering.ptx.atomics import PLAIN_ATOMICS
from strata_kernels.lowering.ptx.conversions import NARROW_CONVERSIONS
from strata_kernels.lowering.ptx.dependent_launch import NO_DEPENDENT_LAUNCH
from strata_kernels.lowering.ptx.hidden_operands import KEPT_CONSTANTS, KEPT_MASKS, KEPT_NEGATIONS, KEPT_PAIRS
from strata_kernels.lowering.ptx.hints import NO_HINTS
from strata_kernels.lowering.ptx.maths import NEWER_MATHS
from strata_kernels.lowering.ptx.reading import opcodes
from strata_kernels.lowering.ptx.wgmma_waits import WGMMA_WAITS
from strata_matrix import KNOWN_RELEASES, Arch, Target, Version
from strata_matrix.faults import ptxas_faults, triton_faults

_FOR_FEATURES = (  # in the order in which they run
    PLAIN_DESCRIPTORS,
    MICROSCALED_PRODUCTS,
    FP8,
    WIDE_SUMS,
    SCALED_PRODUCTS,
    DP4A_PRODUCTS,
    INT8_PRODUCTS,
    VOLTA_PRODUCTS,
    PREFETCH,
    PRODUCTS_IN_PIECES,
    TURING_PRODUCTS,
    HELD_OPERANDS,
    PACKED_TILES,
    PLAIN_ATOMICS,
    NO_HINTS,
    NEWER_MATHS,
    NARROW_CONVERSIONS,
    NO_DEPENDENT_LAUNCH,
)
# Without these a kernel is still right, and only slower. If it fails to compile, they are given up in this order.
OPTIONAL = (PACKED_TILES, PREFETCH, DP4A_PRODUCTS, SCALED_PRODUCTS, VOLTA_PRODUCTS, TURING_PRODUCTS)
# Each is named by a fault of the matrix. They run after the others of their stage, whose code may need them too.
_REMEDIES = (UNPACKED_PRODUCTS, SMALLEST_SCALES, WGMMA_WAITS, KEPT_NEGATIONS, KEPT_CONSTANTS, KEPT_MASKS, KEPT_PAIRS)
LOWERINGS = {lowering.name: lowering for lowering in (*_FOR_FEATURES, *_REMEDIES)}


class Switch(NamedTuple):
    """Optional lowerings that a real card may be faster without."""

    lowerings: tuple[Lowering, ...]
    features: frozenset[str] = frozenset()  # the arch is compiled for as if it lacked these


TENSOR_CORES = "tensor-cores"  # a GTX 16 is an sm75 without them
SWITCHES = {
    "prefetch": Switch((PREFETCH,)),
    "dp4a": Switch((DP4A_PRODUCTS,)),
    TENSOR_CORES: Switch((TURING_PRODUCTS, VOLTA_PRODUCTS), frozenset({"mma", "ldmatrix", "int8-mma"})),
}


def switches_of(variant: Variant) -> list[str]:
    """Those that would change it."""
    applied = {each.name for each in variant.lowerings}
    return [name for name, switch in SWITCHES.items() if any(each.name in applied for each in switch.lowerings)]


def can_lower_ir(triton: Version, *, is_gluon: bool) -> bool:
    """An older release's IR has other forms, and a Gluon kernel chooses its own layouts and instructions."""
    return triton >= Version.parse(KNOWN_RELEASES["triton"]["supported_from"]) and not is_gluon


def lowerings_of_arch(arch: Arch) -> list[Lowering]:
    """Those for what it lacks, which a kernel may need on it and not on the newest cards."""
    return [each for each in _FOR_FEATURES if each.lacks | each.has and each.serves(arch.features)]


def lowerings_for(
    arch: Arch, triton: Version, ptxas: Version, ir: str, *, is_gluon: bool, without: Collection[Lowering]
) -> list[Lowering]:
    """Those that this IR may need."""
    faults = *ptxas_faults(ptxas, Target.parse(arch.triton_target)), *triton_faults(triton, arch.number)
    remedies = {fault.remedy for fault in faults}
    lacking = {
        each.name
        for each in _FOR_FEATURES
        if each.serves(arch.features)
        and (each.stage == "ptx" or can_lower_ir(triton, is_gluon=is_gluon))
        and each not in without
    }
    chosen = remedies | {name for name in lacking if LOWERINGS[name].stands_in_for not in lacking}
    return [each for name, each in LOWERINGS.items() if name in chosen and _has(ir, each.concerns)]


def lower_ptx(ptx: str, names: Sequence[str], task: Task) -> LoweredPtx:
    try:
        text, applied = apply([LOWERINGS[name] for name in names], ptx, task)
    except UnknownFormError as error:
        raise RefusedError(str(error)) from None
    return LoweredPtx(text, applied, opcodes(text))


def why_unremedied(arch: Arch, triton: Version, ir: str) -> str | None:
    """Why a known fault of this Triton cannot be kept out of this IR. The reason completes "it"."""
    for fault in triton_faults(triton, arch.number):
        remedy = LOWERINGS.get(fault.remedy)
        if remedy and remedy.stage != "ptx" and not can_lower_ir(triton, is_gluon=False) and _has(ir, remedy.concerns):
            return (
                f"meets the known fault {fault.name}: Triton {triton} {fault.effect}. The build can avoid that from "
                f"Triton {KNOWN_RELEASES['triton']['supported_from']} on, so use a later one"
            )
    return None


@functools.lru_cache(maxsize=64)  # each way of building a config asks again
def _has(ir: str, pattern: str) -> bool:
    return bool(re.search(pattern, ir))
