"""FlashAttention-2's functions, with its arguments and their meanings. Gradients are always deterministic."""

from typing import Any

import torch

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.flash_attn.any_width import attend_any_width
from strata_kernels.flash_attn.kv_cache import KvCache, Rotation
from strata_kernels.ops._attention.attending import HEADS_LAST, PACKED, TensorLayout
from strata_kernels.ops._attention.pattern import Pattern
from strata_kernels.ops._attention.wrapper import packed, pattern_of

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over q of (batch, queries, heads, dim), and k and v of (batch, keys, kv_heads, dim).

    `return_attn_probs` adds the log-sum-exp and an empty tensor. It is refused together with dropout.
    """
    op = "flash_attn_func"
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(op, HEADS_LAST, q, k, v, pattern, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for one tensor of (batch, length, 3, heads, dim)."""
    op = "flash_attn_qkvpacked_func"
    q, k, v = _unpacked(op, qkv, 3)
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(op, HEADS_LAST, q, k, v, pattern, return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in one tensor of (batch, keys, 2, kv_heads, dim)."""
    op = "flash_attn_kvpacked_func"
    k, v = _unpacked(op, kv, 2)
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _call(op, HEADS_LAST, q, k, v, pattern, return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> Any:
    """Attention over sequences that follow each other in tensors of (tokens, heads, dim).

    With `block_table`, k and v are paged caches, and there is no gradient.
    """
    op = "flash_attn_varlen_func"
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    pattern = packed(op, pattern, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        pattern = pattern._replace(table=block_table, padding=None, lengths=cu_seqlens_k[1:] - cu_seqlens_k[:-1])
    return _call(op, PACKED, q, k, v, pattern, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for one tensor of (tokens, 3, heads, dim)."""
    op = "flash_attn_varlen_qkvpacked_func"
    q, k, v = _unpacked(op, qkv, 3)
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    pattern = packed(op, pattern, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _call(op, PACKED, q, k, v, pattern, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one tensor of (tokens, 2, kv_heads, dim)."""
    op = "flash_attn_varlen_kvpacked_func"
    k, v = _unpacked(op, kv, 2)
    pattern = _pattern(op, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    pattern = packed(op, pattern, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _call(op, PACKED, q, k, v, pattern, return_attn_probs)


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, if they are given, and attends to the caches.

    The rotary embedding turns k and q by their places in the cache. If it is neither causal nor in a window, all
    queries count as the first. There is no gradient.
    """
    op = "flash_attn_with_kvcache"
    pattern = _pattern(op, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = KvCache.of(op, q, k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table)
    rotation = Rotation.of(op, q, rotary_cos, rotary_sin, rotary_interleaved)
    lengths = cache.lengths
    if k is not None and v is not None and lengths is not None:
        cache.check_new(op, k, v)
        if rotation:
            are_in_order = pattern.causal or pattern.window > 0 or pattern.ahead >= 0
            q = rotation.turn(q, cache.places(q.shape[1] if are_in_order else 1))
            k = rotation.turn(k, cache.places(k.shape[1]))
        cache.append(k, v)
        lengths = lengths + k.shape[1]
    elif k is not None or v is not None or rotation:
        raise LaunchError(f"{op}: k, v and a rotary embedding are for new keys. Pass k, v and cache_seqlens together.")
    pattern = pattern._replace(lengths=lengths, padding=cache_leftpad, table=cache.table, splits=num_splits)
    with torch.no_grad():
        out, lse = attend_any_width(op, HEADS_LAST, q, cache.keys, cache.values, pattern, return_softmax_lse)
    return (out, lse) if return_softmax_lse else out


def _pattern(
    op: str,
    dropout: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    slopes: torch.Tensor | None,
) -> Pattern:
    behind, ahead = window_size
    window = None if behind < 0 else int(behind), None if ahead < 0 else int(ahead)
    return pattern_of(op, causal, scale, window, softcap, slopes, dropout)


def _unpacked(op: str, tensor: torch.Tensor, count: int) -> Any:
    if tensor.dim() < 4 or tensor.shape[-3] != count:
        raise LaunchError(f"{op}: the packed tensor has shape {tuple(tensor.shape)}, not (..., {count}, heads, dim).")
    return tensor.unbind(-3)


def _call(
    op: str, layout: TensorLayout, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pattern: Pattern, wants_more: bool
) -> Any:
    if wants_more and pattern.dropout:
        raise UnsupportedError(f"{op} cannot return the weights that dropout kept. Set return_attn_probs=False.")
    out, lse = attend_any_width(op, layout, q, k, v, pattern, wants_more)
    return (out, lse, out.new_empty(0)) if wants_more else out
