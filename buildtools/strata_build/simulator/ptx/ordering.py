"""Orders a kernel's basic blocks so that running the earliest lanes first makes divergent paths join again.

Every branch then goes forward, except one at the end of each loop.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from strata_build.simulator.instructions.model import Flow
from strata_build.simulator.ptx.steps import BranchTarget, Step


@dataclass(eq=False)
class BasicBlock:
    start: BranchTarget
    steps: list[Step] = field(default_factory=list)
    following: list[BranchTarget] = field(default_factory=list)  # where it branches, and then where it falls through


def ordered_blocks(steps: list[Step | BranchTarget]) -> list[BasicBlock]:
    """Each block ends with the branches that its new place needs. What cannot be reached is left out."""
    blocks = _split(steps)
    first = next(iter(blocks))
    depths = _add_loop_ends(blocks, first)
    # A loop's exits are visited before its body, and so come after it.
    finished = _depth_first(first, lambda start: sorted(blocks[start].following, key=depths.__getitem__))[0]
    order = [blocks[start] for start in reversed(finished)]
    for block, after in zip(order, [*order[1:], None], strict=True):
        last = block.steps[-1]
        if _falls_through(last) and not (after and after.start is block.following[-1]):
            block.steps.append(Step(last.statement, Flow.BRANCH, target=block.following[-1]))
    return order


def _falls_through(step: Step) -> bool:
    return bool(step.guard) or step.flow not in (Flow.BRANCH, Flow.EXIT)


def _split(steps: list[Step | BranchTarget]) -> dict[BranchTarget, BasicBlock]:
    """Labels that stand together become one, so that no block is empty."""
    blocks = [BasicBlock(BranchTarget())]
    same: dict[BranchTarget | None, BranchTarget] = {}
    for item in steps:
        if blocks[-1].steps and (
            isinstance(item, BranchTarget) or blocks[-1].steps[-1].flow in (Flow.BRANCH, Flow.EXIT)
        ):
            blocks.append(BasicBlock(BranchTarget()))
        if isinstance(item, BranchTarget):
            same[item] = blocks[-1].start
        else:
            blocks[-1].steps.append(item)
    for block, after in zip(blocks, [*blocks[1:], None], strict=True):
        last = block.steps[-1]
        if last.target:
            block.steps[-1] = last._replace(target=same[last.target])
            block.following.append(same[last.target])
        if after and _falls_through(last):
            block.following.append(after.start)
    return {block.start: block for block in blocks}


def _depth_first(
    first: BranchTarget, following: Callable[[BranchTarget], Iterable[BranchTarget]]
) -> tuple[list[BranchTarget], dict[BranchTarget, list[BranchTarget]]]:
    """The blocks in the order in which they are finished, and for each loop's head, the blocks that go back to it."""
    finished = []
    loops = defaultdict(list)
    seen = {first}
    path: dict[BranchTarget, Iterator[BranchTarget]] = {first: iter(following(first))}
    while path:
        start = next(reversed(path))
        if (after := next(path[start], None)) is None:
            finished.append(path.popitem()[0])
        elif after in path:
            loops[after].append(start)
        elif after not in seen:
            seen.add(after)
            path[after] = iter(following(after))
    return finished, loops


def _add_loop_ends(blocks: dict[BranchTarget, BasicBlock], first: BranchTarget) -> defaultdict[BranchTarget, int]:
    """Gives each loop one way back, where its lanes meet, and tells how many loops each block is in."""
    reached, loops = _depth_first(first, lambda start: blocks[start].following)
    before = defaultdict(list)
    for start in reached:
        for after in blocks[start].following:
            before[after].append(start)
    depths: defaultdict[BranchTarget, int] = defaultdict(int)
    for head, ends in loops.items():
        body = {head}
        waiting = [*ends]
        while waiting:
            if (start := waiting.pop()) not in body:
                body.add(start)
                waiting += before[start]
        for start in body:
            depths[start] += 1
    for head, ends in loops.items():
        if len(ends) > 1:
            back = Step(blocks[ends[-1]].steps[-1].statement, Flow.BRANCH, target=head)
            end = BasicBlock(BranchTarget(), [back], [head])
            blocks[end.start] = end
            depths[end.start] = depths[head]
            for start in ends:
                _redirect(blocks[start], head, end.start)
    return depths


def _redirect(block: BasicBlock, old: BranchTarget, new: BranchTarget) -> None:
    block.following = [new if each is old else each for each in block.following]
    if block.steps[-1].target is old:
        block.steps[-1] = block.steps[-1]._replace(target=new)
