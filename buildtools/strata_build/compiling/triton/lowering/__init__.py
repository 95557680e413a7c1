"""Rewrites what a card lacks, or a compiler gets wrong, into what works. Each lowering is one module."""

import re

from strata_build.compiling.triton.lowering.instructions.wgmma_waits import WGMMA_WAITS, is_exposed
from strata_build.compiling.triton.lowering.model import Lowering
from strata_build.compiling.triton.lowering.products.turing import TURING_PRODUCTS
from strata_build.compiling.triton.lowering.products.volta import VOLTA_PRODUCTS
from strata_matrix import KNOWN_RELEASES, Arch, Version
from strata_matrix.bugs import bugs_of

_FOR_FEATURES = (VOLTA_PRODUCTS, TURING_PRODUCTS)  # in the order in which they run
LOWERINGS = {lowering.name: lowering for lowering in (*_FOR_FEATURES, WGMMA_WAITS)}
# nvcc's code is not rewritten, so its author has to avoid a bug.
BY_HAND = {
    WGMMA_WAITS.name: "wait with wgmma.wait_group 0 in a kernel whose wgmma reads its left operand from registers"
}


def lowerings_for(arch: Arch, triton: Version, ptxas: Version, ir: str, *, is_gluon: bool) -> list[Lowering]:
    """Those that this IR may need."""
    remedies = {bug.lowering for bug in (*bugs_of("ptxas", ptxas, arch), *bugs_of("triton", triton, arch))}
    # An older release's IR has other forms, and a Gluon kernel chooses its own layouts and instructions.
    is_known_ir = triton >= Version.parse(KNOWN_RELEASES["triton"]["supported_from"]) and not is_gluon
    lacking = {
        each.name for each in _FOR_FEATURES if each.serves(arch.features) and (is_known_ir or each.stage == "ptx")
    }
    return [each for name, each in LOWERINGS.items() if name in remedies | lacking and re.search(each.concerns, ir)]


def exposed_to(ptx: str) -> list[str]:
    """The remedies for compiler bugs that would change this PTX."""
    return [WGMMA_WAITS.name] * is_exposed(ptx)
