"""Runs one launch from the wheel and through plain Triton on the same memory, and compares all that they wrote."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from strata_build.workloads.memory import SavedMemory, copy_of
from strata_build.workloads.verifying.measuring import Gap, Output, measure, measure_sorted
from strata_build.workloads.verifying.nudging import respond
from strata_build.workloads.verifying.tolerance import Tolerance
from strata_build.workloads.verifying.views import Place, equal, views_of
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.plain_kernel import NoReferenceError

SPREAD_FACTOR = 4  # two runs show a typical gap, and not the largest
WIDEST_SPREAD = 2.0**-4  # with more, a wrong sum would pass too
_NUDGE_FACTOR = 8  # inputs are nudged by this many times the tolerance


class Comparison(NamedTuple):
    wrote: bool  # whether either run changed any memory
    gaps: list[Gap]  # none if all bytes are equal
    repeats: bool  # whether two runs of plain Triton wrote the same


def compare_runs(
    values: Arguments,
    from_wheel: Callable[[], None],
    plain: Callable[[], None],
    tolerance: Tolerance,
    *,
    is_simulated: bool = False,
) -> Comparison:
    """Each run returns when its work is done. The memory is left as plain Triton wrote it, so no fault spreads.

    If a run raises NoReferenceError, the memory is left as it was.
    """
    memory = SavedMemory(values.values())
    try:
        return _compare(values, memory, from_wheel, plain, tolerance, is_simulated=is_simulated)
    except NoReferenceError:
        memory.restore()
        raise


def _compare(
    values: Arguments,
    memory: SavedMemory,
    from_wheel: Callable[[], None],
    plain: Callable[[], None],
    tolerance: Tolerance,
    *,
    is_simulated: bool,
) -> Comparison:
    own = []
    if tolerance.unordered or not is_simulated:  # where runs are dear, and a race is reported as one
        _, outputs = _against_plain(values, memory, plain, plain)
        own = [measure(output, tolerance._replace(own_scales=False)) for _, output in outputs]
        memory.restore()
    # Two runs that put their values in other places say nothing of how sums vary.
    sums_vary = tolerance.unordered and not tolerance.permutes
    spread = {gap.name: min(SPREAD_FACTOR * gap.fraction, WIDEST_SPREAD) for gap in own if sums_vary}

    def judge(place: Place, output: Output) -> Gap:
        allowed = tolerance._replace(fraction=tolerance.fraction + spread.get(output.view.name, 0.0))
        gap = measure(output, allowed)
        if gap.problem and tolerance.permutes and not (in_order := measure_sorted(output, allowed)).problem:
            return in_order
        if gap.problem and allowed.fraction and output.view.dtype.is_floating_point:
            response = respond(values, memory, plain, place, output.view, _NUDGE_FACTOR * allowed.fraction)
            return measure(output, allowed, response)
        return gap

    wrote, outputs = _against_plain(values, memory, from_wheel, plain)
    return Comparison(wrote, [judge(*each) for each in outputs], repeats=not own)


def _against_plain(
    values: Arguments, memory: SavedMemory, run: Callable[[], None], plain: Callable[[], None]
) -> tuple[bool, Iterator[tuple[Place, Output]]]:
    """Whether either changed any memory, and the views in which they differ. Each is good until the next is taken."""
    run()
    first = {place: copy_of(memory.live[place]) for place in _changed(memory)}
    memory.restore()
    plain()
    changed = {*first, *_changed(memory)}

    def differing() -> Iterator[tuple[Place, Output]]:
        for place in (place for place in memory.live if place in changed):
            ours = first.pop(place) if place in first else copy_of(memory.before[place])
            for view in views_of(values, place):
                output = Output(view, *map(view.within, (ours, memory.live[place], memory.before[place])))
                if not equal(output.ours, output.theirs):
                    yield place, output
                    output.ours.copy_(output.theirs)  # so that each difference is met once

    return bool(changed), differing()


def _changed(memory: SavedMemory) -> list[Place]:
    return [place for place, data in memory.live.items() if not equal(memory.before[place], data)]
