"""Runs one launch from the wheel and through plain Triton on the same memory, and compares all that they wrote."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from strata_build.workloads.memory import SavedMemory, copy_of, place_of, tensor_of
from strata_build.workloads.verifying.tolerance import Tolerance
from strata_kernels.format.signature import ELEMENTS, element_of

_PIECE = 1 << 23  # elements at a time, which bounds the memory that comparing takes
_SPREAD_FACTOR = 4  # two runs show a typical gap, and not the largest
_WIDEST_SPREAD = 2.0**-4  # with more, a wrong sum would pass too
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {element: getattr(torch, name) for name, element in reversed(ELEMENTS.items()) if hasattr(torch, name)}


class Gap(NamedTuple):
    """How one argument, or the rest of its storage, differs between two runs."""

    name: str
    fraction: float  # the largest difference, as a fraction of the largest magnitude; 0 for integers
    allowed: float
    problem: str | None
    permuted: bool = False


class Comparison(NamedTuple):
    wrote: bool  # whether either run changed any memory
    gaps: list[Gap]  # none if all bytes are equal
    repeats: bool  # whether two runs of plain Triton wrote the same


class _View(NamedTuple):
    name: str
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def within(self, data: Any) -> Any:
        """The elements' bits, for which torch has every operation, as it doesn't for fp8 or uint32."""
        size = self.dtype.itemsize
        return data[: len(data) // size * size].view(_BITS[size]).as_strided(self.shape, self.strides, self.offset)


def named_leaves(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """With tuples flattened: `pair[1]`."""
    for name, value in values.items():
        if isinstance(value, tuple):
            yield from named_leaves({f"{name}[{index}]": item for index, item in enumerate(value)})
        else:
            yield name, value


def compare_runs(
    values: dict[str, Any], from_wheel: Callable[[], None], plain: Callable[[], None], tolerance: Tolerance
) -> Comparison:
    """Each run returns when its work is done. The memory is left as plain Triton wrote it, so no fault spreads."""
    memory = SavedMemory(values.values())

    def against_plain(run: Callable[[], None], spread: dict[str, float]) -> tuple[bool, list[Gap]]:
        run()
        first = {place: copy_of(memory.live[place]) for place in _changed(memory)}
        memory.restore()
        plain()
        changed = {*first, *_changed(memory)}
        gaps: list[Gap] = []
        for place in (place for place in memory.live if place in changed):
            data = first.pop(place) if place in first else copy_of(memory.before[place])
            views = _views(values, place)
            gaps += _compare_storage(views, data, memory.live[place], memory.before[place], tolerance, spread)
        return bool(changed), gaps

    _, own = against_plain(plain, {})
    memory.restore()
    # Two runs that put their values in other places say nothing of how sums vary.
    sums_vary = tolerance.unordered and not tolerance.permutes
    spread = {gap.name: min(_SPREAD_FACTOR * gap.fraction, _WIDEST_SPREAD) for gap in own if sums_vary}
    wrote, gaps = against_plain(from_wheel, spread)
    return Comparison(wrote, gaps, repeats=not own)


def _changed(memory: SavedMemory) -> list[tuple[int, int]]:
    return [place for place, data in memory.live.items() if not _equal(memory.before[place], data)]


def _equal(left: Any, right: Any) -> bool:
    return all(torch.equal(*pair) for _, pair in _pieces([left, right], right.device))


def _pieces(tensors: list[Any], device: Any) -> Iterator[tuple[int, list[Any]]]:
    """Matching parts of tensors of one shape, flattened and in order, each with the position of its first element."""
    first = tensors[0]
    if first.numel() <= _PIECE:
        yield 0, [tensor.reshape(-1).to(device) for tensor in tensors]
        return
    axis = next(axis for axis, size in enumerate(first.shape) if size > 1)
    start = 0
    for half in zip(*(tensor.chunk(2, axis) for tensor in tensors), strict=True):
        yield from ((start + position, piece) for position, piece in _pieces(list(half), device))
        start += half[0].numel()


def _views(values: dict[str, Any], place: tuple[int, int]) -> list[_View]:
    """The arguments in one storage, and then all of it. Of two that overlap, the smaller says what a byte is."""
    views = []
    for name, leaf in named_leaves(values):
        if (tensor := tensor_of(leaf)) is not None and place_of(tensor) == place:
            dtype = _DTYPES.get(element_of(leaf if hasattr(leaf, "dtype") else tensor))
            if dtype is None or dtype.itemsize != tensor.element_size():
                dtype = _BITS[tensor.element_size()]
            # An expanded tensor repeats its elements.
            shape = tuple(
                size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            views.append(_View(name, dtype, shape, tensor.stride(), tensor.storage_offset()))
    views.sort(key=lambda view: (math.prod(view.shape) * view.dtype.itemsize, not view.dtype.is_floating_point))
    name, dtype, size = f"the storage around {views[-1].name}", views[-1].dtype, place[1]
    odd_bytes = [_View(name, torch.uint8, (size,), (1,), 0)] if size % dtype.itemsize else []
    return [*views, _View(name, dtype, (size // dtype.itemsize,), (1,), 0), *odd_bytes]


def _compare_storage(
    views: list[_View], ours: Any, theirs: Any, before: Any, tolerance: Tolerance, spread: dict[str, float]
) -> Iterator[Gap]:
    """Overwrites `ours`, so that each difference is met once."""
    for view in views:
        left, right = view.within(ours), view.within(theirs)
        if _equal(left, right):
            continue
        scale = _largest_written(view.dtype, right, view.within(before))
        own = tolerance._replace(fraction=tolerance.fraction + spread.get(view.name, 0.0))
        gap = _measure(view, left, right, scale, own)
        if gap.problem and tolerance.permutes:
            in_order = _measure(view, _sorted(left, view.dtype), _sorted(right, view.dtype), scale, own)
            gap = gap if in_order.problem else in_order._replace(permuted=True)
        yield gap
        left.copy_(right)


def _sorted(bits: Any, dtype: Any) -> Any:
    flat = bits.reshape(-1)
    return flat[(flat.view(dtype).double() if dtype.is_floating_point else flat).argsort()]


def _largest_written(dtype: Any, after: Any, before: Any) -> float:
    """What a kernel leaves alone may be uninitialised, and of any size."""
    largest = 0.0
    for _, (new, old) in _pieces([after, before], after.device) if dtype.is_floating_point else ():
        magnitudes = new.view(dtype).double().abs().nan_to_num(0.0, 0.0)
        largest = max(largest, magnitudes.where(new != old, 0.0).max().item())
    return largest


def _measure(view: _View, ours: Any, theirs: Any, scale: float, tolerance: Tolerance) -> Gap:
    count, largest, first = 0, 0.0, ""
    for start, (left, right) in _pieces([ours, theirs], theirs.device):
        if view.dtype.is_floating_point:
            wrong, distance = _wrong_floats(left.view(view.dtype), right.view(view.dtype), scale, tolerance)
            largest = max(largest, distance)
        else:
            wrong = left != right
        count += int(wrong.sum())
        if count and not first:
            at = int(wrong.to(torch.uint8).argmax())
            wheel, plain = (bits[at].view(view.dtype).item() for bits in (left, right))
            first = f"At {_index(start + at, view.shape)}, the wheel wrote {wheel} and plain Triton {plain}."
    problem = f"{view.name} differs in {count} of {ours.numel()} elements. {first}" if count else None
    if problem and view.dtype.is_floating_point:
        limit = f"{tolerance.fraction * scale:.3g} and one step of the type" if tolerance.rounds else "none"
        problem += f" The largest finite difference is {largest:.3g}, and the allowance is {limit}."
    return Gap(view.name, largest / scale if scale else 0.0, tolerance.fraction, problem)


def _wrong_floats(ours: Any, theirs: Any, scale: float, tolerance: Tolerance) -> tuple[Any, float]:
    """Which elements are too far apart, and the largest finite distance."""
    kind, left, right = torch.finfo(ours.dtype), ours.double(), theirs.double()
    finite = left.isfinite() & right.isfinite()
    distance = (left - right).abs().where(finite, 0.0)
    step = kind.eps * torch.maximum(left.abs(), right.abs()).clamp(min=kind.smallest_normal) * tolerance.rounds
    alike = (left == right) | (left.isnan() & right.isnan())
    return torch.where(finite, distance > tolerance.fraction * scale + step, ~alike), distance.max().item()


def _index(position: int, shape: tuple[int, ...]) -> list[int]:
    return [position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
