"""All that an attention call says beside q, k and v, and the kernels' arguments for it."""

import math
from typing import Any, NamedTuple

import torch

from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import ALIGNMENT

MAX_LENGTH = 2**30  # sums of two positions are int32
RUN = 8  # the elements of 16 bytes. Kernels take head dims and strides in this unit
LOG2_E = math.log2(math.e)
_MAX_ROW_STRIDE = 2**22  # offsets within a tile are int32


class Pattern(NamedTuple):
    """Sequence b has the keys from padding[b] to lengths[b], and the queries from query_starts[b] to query_ends[b].

    If there are more sequences than the tensors' batch, that is 1, and they are packed in it.
    """

    lengths: torch.Tensor | None
    padding: torch.Tensor | None
    table: torch.Tensor | None
    causal: bool
    window: int  # the keys that a query sees up to its own, with that one. 0 for all
    scale: float | None  # None for the usual one
    ahead: int = -1  # and after its own, unless it is causal. -1 for all
    query_starts: torch.Tensor | None = None
    query_ends: torch.Tensor | None = None
    most_queries: int = -1  # of one sequence. -1 if only the tensors limit them
    most_keys: int = -1
    softcap: float = 0.0
    slopes: torch.Tensor | None = None  # of shape (heads,) or (sequences, heads)
    mask: torch.Tensor | None = None  # it broadcasts to (batch, heads, queries, keys)
    dropout: float = 0.0
    seed: torch.Tensor | None = None
    splits: int = 0  # of each sequence's keys. 0 leaves it to the plan


def scale_of(pattern: Pattern, q: torch.Tensor) -> float:
    return float(q.shape[-1] ** -0.5) if pattern.scale is None else pattern.scale


def is_aligned(tensor: torch.Tensor) -> bool:
    first, second, third, step = tensor.stride()
    return bool(step == 1 and tensor.data_ptr() % ALIGNMENT == (first | second | third) % RUN == 0)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if its rows are not dense and aligned."""
    if is_aligned(tensor) and tensor.stride(2) < _MAX_ROW_STRIDE:
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def with_strides(tensor: torch.Tensor, axes: tuple[int, ...] = (0, 1, 2)) -> tuple[Any, ...]:
    """An aligned tensor as the kernels take it. The axes are those of its batch, its heads and its length."""
    return tensor, *(tensor.stride(axis) // RUN for axis in axes)


def count_sequences(pattern: Pattern, q: torch.Tensor) -> int:
    return len(q if pattern.query_starts is None else pattern.query_starts)


def longest(most: int, length: int) -> int:
    return length if most < 0 else min(most, length)


def reach_of(pattern: Pattern) -> tuple[int, int]:
    """How many keys a query sees before its own, and how many after."""
    behind = pattern.window - 1 if pattern.window else MAX_LENGTH
    ahead = 0 if pattern.causal else pattern.ahead if pattern.ahead >= 0 else MAX_LENGTH
    return min(behind, MAX_LENGTH - 1), min(ahead, MAX_LENGTH - 1)


def query_span(pattern: Pattern, q: torch.Tensor) -> tuple[Any, ...]:
    return _span(pattern.query_starts, pattern.query_ends, q.shape[2], pattern.most_queries, q.device)


def key_span(pattern: Pattern, keys: int, device: torch.device) -> tuple[Any, ...]:
    return _span(pattern.padding, pattern.lengths, keys, pattern.most_keys, device)


def _span(
    starts: torch.Tensor | None, ends: torch.Tensor | None, length: int, most: int, device: torch.device
) -> tuple[Any, ...]:
    bounds = *_wheel.optional(starts, torch.int32, device), *_wheel.optional(ends, torch.int32, device)
    return *bounds, length, longest(most, length)


def has_extras(pattern: Pattern) -> bool:
    return bool(pattern.softcap or pattern.dropout) or pattern.slopes is not None or pattern.mask is not None


def extras_of(pattern: Pattern, q: torch.Tensor, keys: int) -> tuple[Any, ...]:
    device = q.device
    slopes: tuple[Any, ...] = _wheel.null(torch.float32, device), 0, -1
    if pattern.slopes is not None:
        slopes = pattern.slopes, *pattern.slopes.expand(count_sequences(pattern, q), q.shape[1]).stride()

    no_booleans = _wheel.null(torch.bool, device)
    no_numbers = _wheel.null(q.dtype, device)
    mask: tuple[Any, ...] = no_booleans, no_numbers, 0, 0, 0, 0, 0
    if pattern.mask is not None:
        size = pattern.mask.itemsize
        tensors = (pattern.mask, no_numbers) if pattern.mask.dtype == torch.bool else (no_booleans, pattern.mask)
        mask = *tensors, size, *(stride * size for stride in pattern.mask.expand(*q.shape[:3], keys).stride())

    seed = _wheel.null(torch.int64, device) if pattern.seed is None else pattern.seed
    dropout = seed, int(pattern.dropout * 2**31), 1 / (1 - pattern.dropout)
    return pattern.softcap * LOG2_E, slopes, mask, dropout
