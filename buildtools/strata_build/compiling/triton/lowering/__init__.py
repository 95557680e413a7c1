"""Rewrites what a card lacks, or a compiler gets wrong, into what works. Each lowering is one module."""

import functools
import re
from collections.abc import Collection

from strata_build.compiling.triton.lowering.fp8 import FP8
from strata_build.compiling.triton.lowering.instructions.atomics import PLAIN_ATOMICS
from strata_build.compiling.triton.lowering.instructions.hints import NO_HINTS
from strata_build.compiling.triton.lowering.instructions.maths import NEWER_MATHS
from strata_build.compiling.triton.lowering.instructions.wgmma_waits import WGMMA_WAITS, is_exposed
from strata_build.compiling.triton.lowering.model import Lowering
from strata_build.compiling.triton.lowering.prefetch import PREFETCH
from strata_build.compiling.triton.lowering.products.integers import DP4A_PRODUCTS, INT8_PRODUCTS
from strata_build.compiling.triton.lowering.products.microscaled import MICROSCALED_PRODUCTS
from strata_build.compiling.triton.lowering.products.pieces import PRODUCTS_IN_PIECES
from strata_build.compiling.triton.lowering.products.scaled import SCALED_PRODUCTS
from strata_build.compiling.triton.lowering.products.turing import TURING_PRODUCTS
from strata_build.compiling.triton.lowering.products.volta import VOLTA_PRODUCTS
from strata_build.compiling.triton.lowering.products.wide_sums import WIDE_SUMS
from strata_matrix import KNOWN_RELEASES, Arch, Version
from strata_matrix.bugs import bugs_of

_FOR_FEATURES = (  # in the order in which they run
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
    PLAIN_ATOMICS,
    NO_HINTS,
    NEWER_MATHS,
)
# Without these a kernel is still right, and only slower. If it fails to compile, they are given up in this order.
OPTIONAL = (PREFETCH, DP4A_PRODUCTS, SCALED_PRODUCTS, VOLTA_PRODUCTS, TURING_PRODUCTS)
LOWERINGS = {lowering.name: lowering for lowering in (*_FOR_FEATURES, WGMMA_WAITS)}
# nvcc's code is not rewritten, so its author has to avoid a bug.
BY_HAND = {
    WGMMA_WAITS.name: "wait with wgmma.wait_group 0 in a kernel whose wgmma reads its left operand from registers"
}


def can_lower_ir(triton: Version, *, is_gluon: bool) -> bool:
    """An older release's IR has other forms, and a Gluon kernel chooses its own layouts and instructions."""
    return triton >= Version.parse(KNOWN_RELEASES["triton"]["supported_from"]) and not is_gluon


def lowerings_for(
    arch: Arch, triton: Version, ptxas: Version, ir: str, *, is_gluon: bool, without: Collection[Lowering]
) -> list[Lowering]:
    """Those that this IR may need."""
    remedies = {bug.lowering for bug in (*bugs_of("ptxas", ptxas, arch), *bugs_of("triton", triton, arch))}
    lacking = {
        each.name
        for each in _FOR_FEATURES
        if each.serves(arch.features)
        and (each.stage == "ptx" or can_lower_ir(triton, is_gluon=is_gluon))
        and each not in without
    }
    chosen = remedies | {name for name in lacking if LOWERINGS[name].stands_in_for not in lacking}
    return [each for name, each in LOWERINGS.items() if name in chosen and _has(ir, each.concerns)]


@functools.lru_cache(maxsize=64)  # each way of building a config asks again
def _has(ir: str, pattern: str) -> bool:
    return bool(re.search(pattern, ir))


def exposed_to(ptx: str) -> list[str]:
    """The remedies for compiler bugs that would change this PTX."""
    return [WGMMA_WAITS.name] * is_exposed(ptx)
