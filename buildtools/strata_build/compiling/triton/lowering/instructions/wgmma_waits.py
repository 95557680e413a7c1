"""Keeps a wgmma's input registers from being overwritten while it still reads them.

A wgmma runs in the background. The faulty compilers take a wait that leaves some in flight as the end of their inputs'
lives. A wait for all of them is handled rightly, so where a wgmma reads registers, every wait becomes one.
"""

import re

from strata_build.compiling.triton.lowering.model import Lowering, Rewritten, Task

# After the accumulators comes the left operand: a list of registers, or else one descriptor of shared memory.
_READS_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s*\{[^}]*\}\s*,\s*\{")
_PARTIAL_WAIT = re.compile(r"(wgmma\.wait_group\.sync\.aligned)\s+(?!0\s*;)[^;]+;")


def is_exposed(ptx: str) -> bool:
    """For a module of any number of kernels. What comes before the first may be a function that any of them calls."""
    shared, *kernels = ptx.split(".entry ")
    return any(_READS_REGISTERS.search(shared + each) and _PARTIAL_WAIT.search(shared + each) for each in kernels)


def _rewrite(ptx: str, task: Task) -> Rewritten | None:
    return Rewritten(_PARTIAL_WAIT.sub(r"\1 0;", ptx)) if is_exposed(ptx) else None


WGMMA_WAITS = Lowering(
    name="wgmma-waits",
    effect="Each wait for a wgmma waits for all of them, which avoids a compiler bug and changes no result.",
    stage="ptx",
    concerns=r"tt\.dot|warp_group_dot|wgmma",
    rewrite=_rewrite,
)
