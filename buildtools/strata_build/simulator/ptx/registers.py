"""Lets registers that are never needed together share a place, so that a warp's state stays in the CPU's cache."""

import heapq
from typing import NamedTuple

from strata_build.simulator.ptx.ordering import BasicBlock
from strata_build.simulator.ptx.steps import BranchTarget, Register, Step

NARROW_BYTES = 128  # 32 bits for each of 32 lanes


class Allocation(NamedTuple):
    offsets: dict[Register, int]
    size: int


def allocate(blocks: list[BasicBlock], is_wide: list[bool]) -> Allocation:
    offsets = {}
    size = 0
    taken: list[list[tuple[int, int]]] = [[], []]  # narrow and wide places, each with the last step that needs it
    for register, (first, last) in sorted(_lifetimes(blocks).items(), key=lambda item: item[1]):
        places = taken[is_wide[register]]
        if places and places[0][0] < first:
            offsets[register] = heapq.heappop(places)[1]
        else:
            offsets[register] = size
            size += NARROW_BYTES * (2 if is_wide[register] else 1)
        heapq.heappush(places, (last, offsets[register]))
    return Allocation(offsets, size)


def _read_by(step: Step) -> list[Register]:
    """Under a guard, a result may keep its old value."""
    sources = [each for each in step.sources if isinstance(each, int)]
    return [*sources, step.guard.register, *step.results] if step.guard else sources


def _lifetimes(blocks: list[BasicBlock]) -> dict[Register, tuple[int, int]]:
    """From a register's first step to its last, and over every loop that may carry its value round."""
    spans: dict[Register, tuple[int, int]] = {}
    starts: dict[BranchTarget, int] = {}
    loops = []
    position = 0
    for block in blocks:
        starts[block.start] = position
        for position, step in enumerate(block.steps, start=position):  # noqa: B020
            for register in (*_read_by(step), *step.results):
                spans[register] = spans.get(register, (position,))[0], position
        loops += [(head, position) for head in block.following if head in starts]
        position += 1
    needed = _needed_at_starts(blocks) if loops else {}
    for head, end in reversed(loops):
        for register in needed[head]:
            first, last = spans[register]
            if first <= end:
                spans[register] = min(first, starts[head]), max(last, end)
    return spans


def _needed_at_starts(blocks: list[BasicBlock]) -> dict[BranchTarget, set[Register]]:
    needed: dict[BranchTarget, set[Register]] = {}
    written: dict[BranchTarget, set[Register]] = {}
    for block in blocks:
        own = needed[block.start] = set()
        written[block.start] = {register for step in block.steps for register in step.results}
        for step in reversed(block.steps):
            own.difference_update(step.results)
            own.update(_read_by(step))
    total = None
    while total != (total := sum(map(len, needed.values()))):
        for block in reversed(blocks):
            for after in block.following:
                needed[block.start] |= needed[after] - written[block.start]
    return needed
