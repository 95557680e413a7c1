"""Keeps in registers an operand that a loop multiplies by in every turn, such as attention's queries.

Triton leaves such a tile in shared memory, and reads it again in each turn. Read once before the loop, it frees that
memory for the loop's own tiles.
"""

from strata_kernels.lowering.ir.module import Module, Operation
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    if not compiler.task.held:
        return None
    module = Module(ir)
    defined = module.definitions()
    held = set[Operation]()
    for load in module.walk():
        source = defined.get(load.operands[0]) if load.name == "ttg.local_load" else None
        if not source or source.name != "ttg.local_alloc" or "mutable" in source.line or source.parent is load.parent:
            continue
        if source in held or len(held) < compiler.task.held:
            held.add(source)
            source.insert_after(load)
            load.replace_with()
    return Rewritten(str(module)) if held else None


HELD_OPERANDS = Lowering(
    name="held-operands",
    effect="An operand that a loop does not change waits in registers, to fit shared memory. No result changes.",
    stage="scheduled",
    concerns=r"scf\.for",
    rewrite=_rewrite,
    has=frozenset({"mma", "ldmatrix"}),
    lacks=frozenset({"cp-async"}),
)
