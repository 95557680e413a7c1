"""Launches the forward pass of attention."""

from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _wheel
from strata_kernels.ops._attention.pattern import (
    LOG2_E,
    MAX_LENGTH,
    RUN,
    Pattern,
    aligned,
    count_sequences,
    extras_of,
    has_extras,
    is_aligned,
    key_span,
    longest,
    query_span,
    reach_of,
    scale_of,
    with_strides,
)
from strata_kernels.ops._attention.planning import AttentionProblem, plan_for
from strata_kernels.ops._checks import ALIGNMENT
from strata_kernels.ops._repeating import empty, launch
from strata_kernels.ops._rows import divide_up, is_describable
from strata_kernels.ops._torch_op import TorchOp
from strata_kernels.ops._wheel import Config
from strata_kernels.runtime.descriptors import Descriptor


def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    pattern: Pattern,
    config: Config | None,
) -> None:
    """The tensors are (batch, heads, length, dim), but paged caches are (blocks, block size, heads, dim)."""
    device = q.device
    batch, heads, queries, dim = q.shape
    table = pattern.table
    kv_heads, keys = k.shape[1:3] if table is None else (k.shape[2], table.shape[1] * k.shape[1])
    group = heads // max(kv_heads, 1)
    if q.numel() and max(queries * group, keys) >= MAX_LENGTH:
        raise LaunchError(f"attention: keys, and queries times the heads of a group, must number below {MAX_LENGTH}.")
    sequences = count_sequences(pattern, q)
    behind, ahead = reach_of(pattern)
    has_all_queries = pattern.query_starts is None
    problem = AttentionProblem(
        q_shape=torch.Size((sequences, heads, longest(pattern.most_queries, queries), dim)),
        kv_heads=kv_heads,
        keys=keys,
        causal=ahead == 0,
        seen=min(keys, behind + 1 + ahead),
        paged=table is not None,
        splits=pattern.splits if has_all_queries else 1,
        dtype=q.dtype,
        device=device,
        forced=tuple(config.items()) if config else (),
    )
    # TMA would read the keys that these hide, which may be NaN.
    is_whole = has_all_queries and pattern.lengths is None and pattern.padding is None and behind + 1 >= keys
    is_plain = is_whole and (ahead == 0 or ahead >= queries) and not has_extras(pattern) and dim % 16 == 0
    plan = plan_for(problem, allow_tma=is_plain and is_describable(k) and is_describable(v))
    if not plan.programs:
        return
    scale = scale_of(pattern, q) * LOG2_E
    q = aligned(-q if scale < 0 else q)
    scale = abs(scale)
    grid = (plan.programs,)
    no_floats = _wheel.null(torch.float32, device)
    logs = no_floats if lse is None else lse
    has_lse = int(lse is not None)
    if plan.kernel == "attention_tma":
        tensors = with_strides(q), Descriptor(k), Descriptor(v), with_strides(out), logs
        counts = batch * kv_heads, kv_heads, group, queries, keys, dim, int(problem.causal), int(plan.is_paired)
        launch(plan.kernel, grid, *tensors, *counts, has_lse, scale, **plan.keywords)
        return

    if table is None:
        pages: tuple[Any, ...] = _wheel.null(torch.int32, device), 0, 1, 1, 0, 1
        views = [with_strides(each) for each in (q, aligned(k), aligned(v), out)]
    else:
        pages = _pages(k, v, table)
        views = [with_strides(q), with_strides(k, (0, 2, 1)), with_strides(v, (0, 2, 1)), with_strides(out)]
    spans = query_span(pattern, q), key_span(pattern._replace(most_keys=-1), keys, device)
    sizes = sequences, int(sequences != batch), kv_heads, group, dim // RUN, behind, ahead, plan.section
    described = pages, *spans, extras_of(pattern, q, keys), sizes, plan.splits

    if plan.splits == 1:
        launch(plan.kernel, grid, *views, logs, no_floats, *described, has_lse, scale, **plan.keywords)
        return
    rows = batch * heads * queries
    partial = empty(q, (rows * plan.splits * (dim + 1),), torch.float32)
    partial_lse = partial[rows * plan.splits * dim :]
    launch(plan.kernel, grid, *views, partial_lse, partial, *described, 1, scale, **plan.keywords)
    merged = partial, partial_lse, with_strides(out), logs, heads, queries, plan.splits, dim // RUN, has_lse
    launch("attention_merge", (rows, plan.merge_slices), *merged)


def _pages(k: torch.Tensor, v: torch.Tensor, table: torch.Tensor) -> tuple[Any, ...]:
    if not (is_aligned(k) and is_aligned(v)):
        raise LaunchError(
            f"paged_attention: the caches have strides {k.stride()} and {v.stride()}. Each must start at a multiple "
            f"of {ALIGNMENT} bytes, with a last stride of 1 and others that are multiples of {RUN}."
        )
    if table.shape[1] > 1 and table.stride(1) != 1:
        raise LaunchError(f"paged_attention: block_table has strides {table.stride()}. Its last stride must be 1.")
    pages, size = k.shape[:2]
    shift = MAX_LENGTH.bit_length() + size.bit_length()
    return table, table.stride(0), size, divide_up(1 << shift, size), shift, pages


FORWARD = TorchOp("attention", _launch)
