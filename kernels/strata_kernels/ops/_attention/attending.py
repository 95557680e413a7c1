"""The one way into attention, in any layout: its checks, its results' memory, and its place in autograd."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops._attention.backward_launch import BACKWARD
from strata_kernels.ops._attention.forward_launch import FORWARD
from strata_kernels.ops._attention.pattern import RUN, Pattern, count_sequences
from strata_kernels.ops._attention.planning import HEAD_DIMS, MAX_SPLITS
from strata_kernels.ops._checks import check_form, check_tensors
from strata_kernels.ops._repeating import empty, never_repeat
from strata_kernels.ops._torch_op import (
    apart,
    joined,
    once_differentiable,
    wants_gradient,
    with_autocast,
    without_gradient,
)
from strata_kernels.ops._wheel import Config


class TensorLayout(NamedTuple):
    """Of q, k and v, and so of the result and the gradients."""

    axes: str
    rank: int
    by_heads: Callable[[torch.Tensor], torch.Tensor]  # a view of (batch, heads, length, dim)


HEADS_FIRST = TensorLayout("(batch, heads, length, head dim)", 4, lambda tensor: tensor)
HEADS_LAST = TensorLayout("(batch, length, heads, head dim)", 4, lambda tensor: tensor.transpose(1, 2))
PACKED = TensorLayout("(tokens, heads, head dim)", 3, lambda tensor: tensor.transpose(0, 1)[None])


def attend(
    op: str,
    layout: TensorLayout,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    pattern: Pattern,
    *,
    wants_lse: bool = False,
    config: Config | None = None,
) -> tuple[torch.Tensor, Any]:
    """The result, and the log-sum-exp if it is wanted: (batch, heads, queries), or (heads, tokens) if PACKED."""
    q, k, v, mask = with_autocast(q, k, v, pattern.mask)
    pattern = pattern._replace(mask=mask)
    _check(op, layout, q, k, v, pattern)
    if pattern.dropout:
        never_repeat()  # a rehearsal would use up a seed
        pattern = pattern._replace(seed=torch.randint(2**63 - 1, (1,), device=q.device))
    if wants_gradient(op, None, pattern.mask, pattern.slopes):
        raise UnsupportedError(f"{op} gives no gradient for a mask or for slopes. Detach them, or use torch's own op.")
    if not wants_gradient(op, None, q, k, v):
        return _forward(layout, q, k, v, pattern, wants_lse, config)
    if pattern.table is not None:
        results = _forward(layout, q, k, v, pattern, wants_lse, config)
        out, lse = [None if each is None else without_gradient(op, each, q, k, v) for each in results]
        return out, lse
    # Views, because torch.compile refuses one tensor given twice.
    out, lse = _Attention.apply(q, k.view_as(k), v.view_as(v), layout, pattern, config, wants_lse)
    return out, lse if wants_lse else None


def _check(op: str, layout: TensorLayout, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pattern: Pattern) -> None:
    check_tensors(
        op,
        q=q,
        k=k,
        v=v,
        key_lengths=pattern.lengths,
        left_padding=pattern.padding,
        query_starts=pattern.query_starts,
        block_table=pattern.table,
        alibi_slopes=pattern.slopes,
        mask=pattern.mask,
    )
    if q.dim() != layout.rank or (pattern.table is None and k.dim() != layout.rank):
        raise LaunchError(f"{op}: q has shape {tuple(q.shape)} and k {tuple(k.shape)}. Both must be {layout.axes}.")
    batch, heads, queries, dim = layout.by_heads(q).shape
    sequences = count_sequences(pattern, layout.by_heads(q))
    if pattern.table is None:
        check_form(op, "k", k, q.dtype, (*([] if layout.rank == 3 else [batch]), *k.shape[-3:-1], dim))
        check_form(op, "v", v, q.dtype, k.shape)
        kv_heads, keys = layout.by_heads(k).shape[1:3]
    else:
        _check_caches(op, q, k, v, pattern.table, sequences)
        kv_heads, keys = k.shape[2], pattern.table.shape[1] * k.shape[1]
    if heads and (not kv_heads or heads % kv_heads):
        raise LaunchError(f"{op}: q has {heads} heads, which must be a multiple of the {kv_heads} of k and v.")
    if dim % RUN or not 0 < dim <= HEAD_DIMS[-1]:
        raise UnsupportedError(
            f"{op}: the head dim is {dim}, and it must be a multiple of {RUN}, up to {HEAD_DIMS[-1]}. "
            "Pad q, k and v with zeros to the next one, and pass the scale of the true size."
        )
    check_form(op, "key_lengths", pattern.lengths, torch.int32, (sequences,))
    check_form(op, "left_padding", pattern.padding, torch.int32, (sequences,))
    if (slopes := pattern.slopes) is not None:
        check_form(op, "alibi_slopes", slopes, torch.float32, (sequences, heads) if slopes.dim() > 1 else (heads,))
    if pattern.mask is not None:
        _check_mask(op, pattern.mask, q.dtype, (batch, heads, queries, keys))
    if not 0 <= pattern.dropout < 1:
        raise LaunchError(f"{op}: the dropout is {pattern.dropout}. Give a probability from 0 up to, but not, 1.")
    if not 0 <= pattern.splits <= MAX_SPLITS:
        raise UnsupportedError(f"{op}: num_splits is {pattern.splits}. Give up to {MAX_SPLITS}, or 0 to leave it open.")
    if not 0 <= pattern.softcap < math.inf:
        raise LaunchError(f"{op}: softcap is {pattern.softcap}. Give a positive number, or 0 for none.")


def _check_caches(
    op: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, table: torch.Tensor, sequences: int
) -> None:
    if k.dim() != 4 or table.dim() != 2 or 0 in k.shape[:2]:
        raise LaunchError(
            f"{op}: k_cache has shape {tuple(k.shape)} and block_table {tuple(table.shape)}. They must be (blocks, "
            "block size, kv_heads, head dim) with room for a key, and (batch, blocks of a sequence)."
        )
    check_form(op, "k_cache", k, q.dtype, (*k.shape[:3], q.shape[-1]))
    check_form(op, "v_cache", v, q.dtype, k.shape)
    check_form(op, "block_table", table, torch.int32, (sequences, table.shape[1]))


def broadcasts(mask: torch.Tensor, shape: tuple[int, ...]) -> bool:
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    return mask.dim() <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def _check_mask(op: str, mask: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if mask.dtype not in (torch.bool, dtype) or not broadcasts(mask, shape):
        raise LaunchError(
            f"{op}: mask is {mask.dtype} of shape {tuple(mask.shape)}. "
            f"It must be torch.bool or {dtype}, and broadcast to {shape}."
        )


def _forward(
    layout: TensorLayout,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    pattern: Pattern,
    wants_lse: bool,
    config: Config | None,
) -> tuple[torch.Tensor, Any]:
    has_gaps = pattern.query_starts is not None  # a query that is in no sequence sees no key
    out = q.new_zeros(q.shape) if has_gaps else empty(q, q.shape)
    rows = layout.by_heads(q).shape[:3]
    lse = None
    if wants_lse:
        shape = rows[4 - layout.rank :]
        lse = q.new_full(shape, math.inf, dtype=torch.float32) if has_gaps else empty(q, shape, torch.float32)
    keys, values = (k, v) if pattern.table is not None else (layout.by_heads(k), layout.by_heads(v))
    FORWARD(layout.by_heads(q), keys, values, layout.by_heads(out), lse, pattern, config=config)
    return out, lse


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        layout: TensorLayout,
        pattern: Pattern,
        config: Config | None,
        wants_lse: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = _forward(layout, q, k, v, pattern, True, config)
        tensors, context.numbers = apart(pattern)
        context.save_for_backward(q, k, v, out, lse, *tensors)
        context.layout = layout
        context.wants_lse = wants_lse
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(context: Any, out_grad: torch.Tensor, lse_grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, out, lse, *tensors = context.saved_tensors
        pattern = Pattern(*joined(tensors, context.numbers))
        has_gaps = pattern.query_starts is not None or pattern.lengths is not None or pattern.padding is not None
        grads = [each.new_zeros(each.shape) if has_gaps else empty(each, each.shape) for each in (q, k, v)]
        views = [context.layout.by_heads(each) for each in (q, k, v, out, out_grad, *grads)]
        BACKWARD(*views[:4], lse, views[4], lse_grad if context.wants_lse else None, *views[5:], pattern)
        return *grads, None, None, None, None
