"""Lets a 16-bit atomic reach the last element of a storage.

Compilers make one from a load and a compare-and-swap of the whole word, whose other half may be past the end. No card
can fault on that, and the swap leaves that half as it was.
"""

import re

from strata_build.simulator.instructions.memory import OVERHANGING
from strata_build.simulator.ptx.steps import BranchTarget, Step

_SWAP = re.compile(r"atom\b.*\.cas\b.*\.b32")
_LOAD = re.compile(r"ld\b.*\.[bu]32")


def allow_overhang(steps: list[Step | BranchTarget]) -> list[Step | BranchTarget]:
    """Marks each load of a word from an address that a swap uses."""
    swapped = {_address(step, _SWAP) for step in steps} - {None}
    return [_marked(step) if _address(step, _LOAD) in swapped else step for step in steps] if swapped else steps


def _address(step: Step | BranchTarget, opcode: re.Pattern[str]) -> object:
    if isinstance(step, Step) and step.form and len(step.results) == 1 and opcode.fullmatch(step.form.opcode):
        return step.sources[0], step.offsets
    return None


def _marked(step: Step | BranchTarget) -> Step:
    assert isinstance(step, Step) and step.form
    return step._replace(form=step.form._replace(opcode=f"{step.form.opcode}.{OVERHANGING}"))
