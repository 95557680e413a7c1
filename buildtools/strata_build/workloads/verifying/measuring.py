"""Measures how one output of the wheel's differs from plain Triton's, against what a tolerance allows."""

import math
from typing import Any, NamedTuple

import torch

from strata_build.workloads.verifying.nudging import Response
from strata_build.workloads.verifying.tolerance import Tolerance
from strata_build.workloads.verifying.views import View, pieces_on

_NEIGHBOURS = 32
_FEWEST_NEIGHBOURS = 8  # along an axis, from which an element takes its own scale
_MOVEMENTS = 2  # how many times as far as nudging moves them, small values may differ


class Gap(NamedTuple):
    """How one argument, or the rest of its storage, differs between two runs."""

    name: str
    fraction: float  # the largest difference, as a fraction of the largest magnitude; 0 for integers
    allowed: float
    problem: str | None
    permuted: bool = False


class Output(NamedTuple):
    """The bits of one view."""

    view: View
    ours: Any
    theirs: Any
    before: Any


def measure(
    output: Output, tolerance: Tolerance, response: Response | None = None, *, reference: str = "plain Triton"
) -> Gap:
    """A response can only excuse a difference."""
    view, ours, theirs, before = output
    tensors = [ours, theirs, before, *(response or ())]
    is_float = view.dtype.is_floating_point
    scale = 0.0
    for _, piece in pieces_on(theirs.device, tensors) if is_float else ():
        scale = max(scale, _written_sizes(view.dtype, piece).max().item())
    count = 0
    largest = 0.0
    first = ""
    for start, piece in pieces_on(theirs.device, tensors):
        left, right = (bits.view(view.dtype) for bits in piece[:2])
        if is_float:
            allowances = _allowances(view.dtype, piece, scale, tolerance)
            wrong, distance = _wrong_floats(left, right, allowances, tolerance)
            largest = max(largest, distance)
        else:
            wrong = piece[0] != piece[1]
        count += int(wrong.sum())
        if count and not first:
            at = int(wrong.flatten().to(torch.uint8).argmax())
            wheel, plain = (bits.flatten()[at].view(view.dtype).item() for bits in piece[:2])
            first = f"At {view.index_of(start + at)}, the wheel wrote {wheel} and {reference} {plain}."
            if is_float and tolerance.rounds:
                first += f" The allowance there is {allowances.flatten()[at]:.3g} and one step of the type."
    problem = f"{view.name} differs in {count} of {ours.numel()} elements. {first}" if count else None
    if problem and is_float:
        problem += f" The largest finite difference is {largest:.3g}."
    return Gap(view.name, largest / scale if scale else 0.0, tolerance.fraction, problem)


def measure_sorted(output: Output, tolerance: Tolerance) -> Gap:
    """For an output that may hold the same values in other places."""
    dtype = output.view.dtype

    def order_of(bits: Any) -> Any:
        return (bits.view(dtype).double() if dtype.is_floating_point else bits).argsort()

    ours, theirs, before = (bits.reshape(-1).to(output.theirs.device) for bits in output[1:])
    order = order_of(theirs)
    in_order = Output(output.view, ours[order_of(ours)], theirs[order], before[order])
    return measure(in_order, tolerance._replace(own_scales=False))._replace(permuted=True)


def _written_sizes(dtype: Any, piece: list[Any]) -> Any:
    """Plain Triton's finite magnitudes. What a kernel leaves alone may be uninitialised, so it counts as 0."""
    _, theirs, before, *response = piece
    is_written = (theirs != before) | response[0] if response else theirs != before
    return theirs.view(dtype).double().abs().nan_to_num(0.0, 0.0).where(is_written, 0.0)


def _allowances(dtype: Any, piece: list[Any], scale: float, tolerance: Tolerance) -> Any:
    sizes = _written_sizes(dtype, piece)
    overall = torch.full_like(sizes, tolerance.fraction * scale)
    if not (tolerance.own_scales and tolerance.fraction):
        return overall
    nearby = _largest_nearby(sizes)
    movements = _MOVEMENTS * _largest_nearby(piece[-1].double()) if len(piece) > 3 else 0.0
    # Zeros have no scale of their own, and nor has rounding noise, which moves as far as it is large.
    return torch.where(nearby > movements, overall.minimum(tolerance.fraction * nearby + movements), overall)


def _largest_nearby(sizes: Any) -> Any:
    """For each element, the largest of its neighbours along an axis, taking the axis where that is least."""
    least = torch.full_like(sizes, math.inf)
    for axis, length in enumerate(sizes.shape):
        if length >= _FEWEST_NEIGHBOURS:
            run = min(_NEIGHBOURS, length)
            # The last run overlaps the one before, so that it is whole too.
            starts = torch.arange(0, length, run, device=sizes.device).clamp(max=length - run)
            largest = sizes.unfold(axis, run, 1).index_select(axis, starts).amax(-1)
            least = least.minimum(largest.repeat_interleave(run, axis).narrow(axis, 0, length))
    return least


def _wrong_floats(ours: Any, theirs: Any, allowances: Any, tolerance: Tolerance) -> tuple[Any, float]:
    """Which elements are too far apart, and the largest finite distance."""
    kind = torch.finfo(ours.dtype)
    left = ours.double()
    right = theirs.double()
    finite = left.isfinite() & right.isfinite()
    distance = (left - right).abs().where(finite, 0.0)
    sizes = torch.maximum(left.abs(), right.abs()).clamp(min=kind.smallest_normal)
    step = kind.eps * sizes if tolerance.rounds else 0.0
    alike = (left == right) | (left.isnan() & right.isnan())
    return torch.where(finite, distance > allowances + step, ~alike), distance.max().item()
