"""Makes a tile that a loop has prefetched cheap to carry to its next turn.

Left alone, each 8-bit or 16-bit element crosses in a register of its own, and is unpacked as soon as it is loaded,
which waits for the load. Here they cross as whole words. The layouts are settled by now, so the words that one turn
packs are those that the next unpacks.

The tiles then go to shared memory together, at the start of the turn. That frees their registers for the next loads,
and they share one pair of barriers.
"""

import math
import re

from strata_kernels.lowering.ir.building import Code, Value
from strata_kernels.lowering.ir.loops import Carried, Loop
from strata_kernels.lowering.ir.module import TENSOR, Module, Operation, element_of, shape_of
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten, Task
from strata_matrix import arch_for

_BITS = re.compile(r"\d+")
_THREADS_THAT_FILL_AN_SM = 256  # by their registers, so that no second block needs shared memory


def _bytes_of(kind: str) -> int:
    found = _BITS.search(element_of(kind))
    return int(found[0]) // 8 if found else 0


def _recoded(code: Code, value: Value, kind: str, outputs: int, inputs: int) -> Value:
    """The first input becomes the first output. ptxas drops the others, which only fill the tensor of words."""
    ptx = " ".join(f"mov.b32 ${number}, {0 if number else f'${outputs}'};" for number in range(outputs))
    constraints = ",".join(["=r"] * outputs + ["r"] * inputs)
    attributes = f'{{constraints = "{constraints}", packed_element = {outputs * inputs} : i32, pure = true}}'
    return code.emit(f'tt.elementwise_inline_asm "{ptx}" {attributes} {value.name} : {value.type} -> {kind}', kind)


def _packed(module: Module, loop: Loop, carried: Carried) -> Carried:
    count = 4 // _bytes_of(carried.type)
    words = carried.type.replace(f"x{element_of(carried.type)},", "xi32,", 1)
    before, start, end = (Code(module) for _ in range(3))
    first = _recoded(before, Value(carried.first, carried.type), words, count, 1)
    following = _recoded(end, Value(carried.next, carried.type), words, count, 1)
    inside = start.new(words)
    loop.operation.use({carried.inside: _recoded(start, inside, carried.type, 1, count).name})
    loop.operation.insert_before(before)
    loop.operation.body[0].insert_before(start)
    loop.operation.body[-1].insert_before(end)
    return Carried(inside.name, first.name, following.name, carried.result, words)


def _stage_early(loop: Operation, tiles: set[str]) -> None:
    for operation in list(loop.body):
        if operation.name == "ttg.local_alloc" and tiles.issuperset(operation.operands) and operation.operands:
            loop.body[0].insert_before(operation)
            operation.replace_with()


def _has_room(module: Module, loop: Operation, task: Task) -> bool:
    """For all of the loop's tiles in shared memory at once, beside those that wait there from before it."""
    used = {name for each in loop.walk() for name in each.operands}
    staged = [each for each in module.walk() if each.name == "ttg.local_alloc" and used.intersection(each.results)]
    kinds = [kind for each in staged for kind in re.findall(TENSOR, each.rest)]
    size = sum(math.prod(shape_of(kind)) * _bytes_of(kind) for kind in kinds)
    arch = arch_for(task.arch)
    blocks = 1 if task.threads >= _THREADS_THAT_FILL_AN_SM else 2
    is_being_fitted = task.held or task.pieces > 1
    return bool(arch and size * blocks <= arch.shared_limit and not is_being_fitted)


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    module = Module(ir)
    used = {name for each in module.walk() for name in each.operands}
    changed = False
    for operation in filter(Loop.is_plain, module.walk()):
        loop = Loop(operation)
        loaded = {each.results[0] for each in operation.body if each.name == "tt.load"}
        passed_on = {each.next for each in loop.carried}
        tiles = [
            each
            for each in loop.carried
            if each.next in loaded
            and each.result not in used
            and each.inside not in passed_on
            and _bytes_of(each.type) in (1, 2)
            and len(shape_of(each.type)) > 1
        ]
        if not tiles or not any(each.name == "tt.dot" for each in operation.body):
            continue
        if _has_room(module, operation, compiler.task):
            _stage_early(operation, {each.inside for each in tiles})
        loop.carried = [_packed(module, loop, each) if each in tiles else each for each in loop.carried]
        loop.write()
        changed = True
    return Rewritten(str(module)) if changed else None


PACKED_TILES = Lowering(
    name="packed-tiles",
    effect="A prefetched tile waits in whole registers, and goes to shared memory early. No result changes.",
    stage="scheduled",
    concerns=r"scf\.for",
    rewrite=_rewrite,
    has=frozenset({"mma", "ldmatrix"}),
    lacks=frozenset({"cp-async"}),
)
