"""Keeps ptxas's known faults out of nvcc's code: by a remedy, or by a refusal that says how to avoid the fault."""

import re
from collections.abc import Collection

from strata_build.toolchains import CudaToolchain
from strata_kernels.faults.patterns import PATTERNS
from strata_kernels.lowering.ptx.hidden_operands import KEPT_CONSTANTS, KEPT_MASKS, KEPT_NEGATIONS, KEPT_PAIRS
from strata_kernels.lowering.ptx.wgmma_waits import WGMMA_WAITS
from strata_matrix import Target
from strata_matrix.cells import DATA
from strata_matrix.faults import FAULTS, ptxas_faults

KNOWN_FAULTS = DATA["faults"]  # for the keys of all that is stored with their remedies
_TARGET = re.compile(r"^\s*\.target\s+(sm_\w+)", re.MULTILINE)
_REMEDIES = {lowering.name: lowering for lowering in (KEPT_NEGATIONS, KEPT_CONSTANTS, KEPT_MASKS, KEPT_PAIRS)}
# This remedy would undo the pipeline that its author wrote, so the choice is theirs.
_BY_HAND = {
    WGMMA_WAITS.name: "wait with wgmma.wait_group 0 in a kernel whose wgmma reads its left operand from registers"
}


def with_remedies(ptx: str, toolchain: CudaToolchain) -> str:
    target = _TARGET.search(ptx)
    for fault in ptxas_faults(toolchain.ptxas_version, Target.parse(target[1])) if target else ():
        if fault.remedy in _REMEDIES and (rewritten := _REMEDIES[fault.remedy].rewrite(ptx)):
            ptx = rewritten.text
    return ptx


def exposed_to(ptx: str) -> list[str]:
    """The faults of any ptxas that would touch this PTX, and that `with_remedies` leaves."""
    left = (fault for fault in FAULTS if fault.tool == "ptxas" and fault.remedy not in _REMEDIES)
    return [fault.name for fault in left if PATTERNS[fault.pattern](ptx)]


def why_miscompiled(exposures: Collection[str], target: str, toolchain: CudaToolchain) -> str | None:
    for fault in ptxas_faults(toolchain.ptxas_version, Target.parse(target)):
        if fault.name in exposures and fault.fixed_in:
            return (
                f"has code that ptxas {toolchain.ptxas_release} may miscompile: it {fault.effect}. That is fixed in "
                f'ptxas {fault.fixed_in}. Set min-cuda = "{fault.fixed_in.major}.0", or {_BY_HAND[fault.remedy]}'
            )
    return None
