"""Drops what lets a launch overlap the one before it. On a card without that, each starts when the last has ended."""

from strata_kernels.faults.instructions import rewrite_instructions
from strata_kernels.lowering.model import Lowering, Rewritten, Task


def _rewrite(ptx: str, task: Task) -> Rewritten | None:
    if "griddepcontrol" not in ptx:
        return None
    text = rewrite_instructions(ptx, lambda each: "" if each.parts[0] == "griddepcontrol" else None)
    return Rewritten(text) if text else None


NO_DEPENDENT_LAUNCH = Lowering(
    name="no-dependent-launch",
    effect="Waits for an earlier launch are dropped, since launches never overlap on this arch. No result changes.",
    stage="ptx",
    concerns=r"griddep|grid_dep",
    rewrite=_rewrite,
    lacks=frozenset({"dependent-launch"}),
)
