"""`attention`, `packed_attention` and `paged_attention`."""

from typing import Any, Literal, overload

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops._attention.attending import HEADS_FIRST, PACKED, attend
from strata_kernels.ops._attention.pattern import MAX_LENGTH, Pattern
from strata_kernels.ops._repeating import repeated
from strata_kernels.ops._wheel import Config

Window = int | tuple[int | None, int | None] | None


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    key_lengths: torch.Tensor | None = ...,
    left_padding: torch.Tensor | None = ...,
    window: Window = ...,
    softcap: float = ...,
    alibi_slopes: torch.Tensor | None = ...,
    mask: torch.Tensor | None = ...,
    dropout: float = ...,
    return_lse: Literal[False] = ...,
    config: Config | None = ...,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    key_lengths: torch.Tensor | None = ...,
    left_padding: torch.Tensor | None = ...,
    window: Window = ...,
    softcap: float = ...,
    alibi_slopes: torch.Tensor | None = ...,
    mask: torch.Tensor | None = ...,
    dropout: float = ...,
    return_lse: Literal[True],
    config: Config | None = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...
@repeated
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: torch.Tensor | None = None,
    left_padding: torch.Tensor | None = None,
    window: Window = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """softmax(q @ k.T * scale) @ v. q is (batch, heads, queries, dim); k and v are (batch, kv_heads, keys, dim).

    Sequence b has the keys from left_padding[b] up to key_lengths[b]; both are int32 of shape (batch,). The last query
    has the sequence's last key for its own, and `causal` hides the keys after a query's own. With it, a number for
    `window` limits a query to that many keys. A pair gives how many it sees before its own and after, or None for all.

    Scores become softcap * tanh(score / softcap). Then a head's slope times the distance from the query's own key is
    taken off, and `mask` is added, or hides the keys where it is False. `return_lse` adds each row's log-sum-exp, in
    float32. A row that sees no key gives zeros and +inf.
    """
    pattern = pattern_of("attention", causal, scale, window, softcap, alibi_slopes, dropout)
    pattern = pattern._replace(lengths=key_lengths, padding=left_padding, mask=mask)
    out, lse = attend("attention", HEADS_FIRST, q, k, v, pattern, wants_lse=return_lse, config=config)
    return (out, lse) if return_lse else out


@repeated
def packed_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_offsets: torch.Tensor,
    key_offsets: torch.Tensor,
    max_queries: int,
    max_keys: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    dropout: float = 0.0,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """`attention` over sequences that follow each other. q is (tokens, heads, dim), and k and v have kv_heads.

    Sequence b has the queries from query_offsets[b] up to query_offsets[b + 1], and likewise its keys. The offsets are
    int32, and no sequence is longer than max_queries or max_keys. The log-sum-exp is (heads, tokens).
    """
    op = "packed_attention"
    pattern = pattern_of(op, causal, scale, window, softcap, alibi_slopes, dropout)
    pattern = packed(op, pattern, query_offsets, key_offsets, max_queries, max_keys)
    out, lse = attend(op, PACKED, q, k, v, pattern, wants_lse=return_lse, config=config)
    return (out, lse) if return_lse else out


@repeated
def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    key_lengths: torch.Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: Window = None,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """`attention` over caches of shape (blocks, block size, kv_heads, dim). It has no gradient.

    Row b of block_table, in int32, lists the blocks that hold sequence b, which has key_lengths[b] keys.
    """
    op = "paged_attention"
    if block_table is None or key_lengths is None:
        raise LaunchError(f"{op}: block_table and key_lengths are required. For dense keys, call ops.attention.")
    pattern = pattern_of(op, causal, scale, window, softcap, alibi_slopes, 0.0)
    pattern = pattern._replace(lengths=key_lengths, table=block_table)
    out, lse = attend(op, HEADS_FIRST, q, k_cache, v_cache, pattern, wants_lse=return_lse, config=config)
    return (out, lse) if return_lse else out


def pattern_of(
    op: str,
    causal: bool,
    scale: float | None,
    window: Window,
    softcap: float,
    slopes: torch.Tensor | None,
    dropout: float,
) -> Pattern:
    behind, ahead = _reach(op, window, causal)
    return Pattern(
        lengths=None,
        padding=None,
        table=None,
        causal=bool(causal),
        window=0 if behind is None else min(behind, MAX_LENGTH) + 1,
        ahead=-1 if ahead is None else min(ahead, MAX_LENGTH),
        scale=None if scale is None else float(scale),
        softcap=float(softcap),
        slopes=slopes,
        dropout=float(dropout),
    )


def _reach(op: str, window: Window, causal: bool) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if isinstance(window, int) and causal and window > 0:
        return window - 1, None
    if isinstance(window, (tuple, list)) and len(window) == 2 and _is_count(window[0]) and _is_count(window[1]):
        return window[0], window[1]
    raise LaunchError(
        f"{op}: window is {window!r}. Give a positive number of keys, with causal=True, or None. "
        "Or give a pair: the keys before a query's own and after it, with None for all."
    )


def _is_count(value: object) -> bool:
    return value is None or (isinstance(value, int) and value >= 0)


def packed(
    op: str, pattern: Pattern, query_offsets: torch.Tensor, key_offsets: torch.Tensor, max_queries: int, max_keys: int
) -> Pattern:
    for offsets in query_offsets, key_offsets:
        if not isinstance(offsets, torch.Tensor):
            raise LaunchError(f"{op}: the sequences' offsets are a {type(offsets).__name__}. Pass a torch tensor.")
        if offsets.dtype != torch.int32 or offsets.dim() != 1 or not len(offsets) or len(offsets) != len(query_offsets):
            raise LaunchError(
                f"{op}: the sequences' offsets are {offsets.dtype} of shape {tuple(offsets.shape)}. "
                "Those of queries and of keys must both be torch.int32 of shape (sequences + 1,)."
            )
    if max_queries < 0 or max_keys < 0:
        raise LaunchError(
            f"{op}: the longest sequence has {max_queries} queries and {max_keys} keys. Neither can be so."
        )
    return pattern._replace(
        query_starts=query_offsets[:-1],
        query_ends=query_offsets[1:],
        padding=key_offsets[:-1],
        lengths=key_offsets[1:],
        most_queries=int(max_queries) if torch.is_tensor(max_queries) else max_queries,
        most_keys=int(max_keys) if torch.is_tensor(max_keys) else max_keys,
    )
