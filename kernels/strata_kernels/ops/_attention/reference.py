"""`attention`, `packed_attention` and `paged_attention` in float64."""

import math
from typing import Any

import torch


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: torch.Tensor | None = None,
    left_padding: torch.Tensor | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    kept: torch.Tensor | float = 1.0,
    dtype: torch.dtype = torch.float64,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and each row's log-sum-exp. The weights are multiplied by `kept`, as dropout does.

    Each step is rounded to `dtype`, so a 16-bit one gives the errors of a plain implementation.
    """
    queries = q.shape[2]
    keys = k.shape[2]
    group = q.shape[1] // k.shape[1]
    key = torch.arange(keys, device=q.device)
    length = keys if key_lengths is None else key_lengths.view(-1, 1, 1, 1)
    exists = (key < length) & (key >= (0 if left_padding is None else left_padding.view(-1, 1, 1, 1)))
    exists = exists.expand(len(q), 1, 1, keys)
    age = torch.arange(-queries, 0, device=q.device)[:, None] + length - key
    behind, ahead = (window - 1, None) if isinstance(window, int) else window or (None, None)
    visible = exists & (age <= (math.inf if behind is None else behind))
    visible = visible & (-age <= (0 if causal else math.inf if ahead is None else ahead))

    k, v = (tensor.to(dtype).masked_fill(~exists.mT, 0).repeat_interleave(group, 1) for tensor in (k, v))
    scores = q.to(dtype) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * age.abs()).to(dtype)
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        scores = scores + mask.to(dtype)
        visible = visible & (mask != -math.inf)
    blind = ~visible.any(-1)
    scores = scores.masked_fill(~visible, -math.inf).masked_fill(blind[..., None], 0)
    weights = scores.softmax(-1).masked_fill(blind[..., None], 0)
    return (weights * kept).to(dtype) @ v, scores.logsumexp(-1).masked_fill(blind, math.inf)


def packed_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    max_queries: int,
    max_keys: int,
    *,
    alibi_slopes: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """One sequence at a time. The offsets must cover all tokens."""
    lengths = query_offsets.diff().tolist(), key_offsets.diff().tolist(), key_offsets.diff().tolist()
    parts = (tensor.transpose(0, 1)[None].split(each, 2) for tensor, each in zip((q, k, v), lengths, strict=True))
    results = []
    for number, sequence in enumerate(zip(*parts, strict=True)):
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(lengths[0]), -1)[number]
        results.append(attention(*sequence, alibi_slopes=slopes, **options))
    out, lse = (torch.cat(each, 2)[0] for each in zip(*results, strict=True))
    return out.transpose(0, 1), lse


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    key_lengths: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = block_table.long().clamp(0, len(k_cache) - 1)
    k, v = (cache[blocks].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    return attention(q, k, v, key_lengths=key_lengths, **{"causal": True} | options)
