"""The shipped attention as transformers' `attn_implementation="strata"`."""

from typing import Any

import torch

from strata_kernels.errors import UnsupportedError
from strata_kernels.flash_attn.any_width import attend_any_width
from strata_kernels.flash_attn.for_torch import causal_from_top_left
from strata_kernels.flash_attn.transformers_masks import MaskSpans, mask_or_spans
from strata_kernels.ops._attention.attending import HEADS_LAST, PACKED
from strata_kernels.ops._attention.pattern import Pattern
from strata_kernels.ops._attention.wrapper import packed, pattern_of

NAME = "strata"
_OP = f'attn_implementation="{NAME}"'
# What some models pass that would change the result.
_REFUSED = "block_indices", "cache", "head_mask", "indices"


def register_with_transformers() -> None:
    """Lets transformers' models take `attn_implementation="strata"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, mask_or_spans)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: MaskSpans | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The tensors are (batch, heads, length, dim), and the result is (batch, length, heads, dim)."""
    for name in _REFUSED:
        if others.get(name) is not None:
            raise UnsupportedError(f'{_OP} cannot take this model\'s {name}. Use "sdpa" or "eager".')
    spans = attention_mask if isinstance(attention_mask, MaskSpans) else MaskSpans()
    pattern = pattern_of(_OP, spans.causal, scaling, (spans.behind, spans.ahead), softcap or 0.0, None, dropout)
    pattern = _within(spans, pattern, query.device)
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if is_causal and query.shape[2] > 1:
            key, value, pattern = causal_from_top_left(query, key, value, pattern)
    mask = attention_mask if isinstance(attention_mask, torch.Tensor) else None
    pattern = pattern._replace(mask=_joined(mask, position_bias, query, key))

    tensors = [each.transpose(1, 2) for each in (query, key, value)]
    offsets = _offsets_of(spans, others) if mask is None and spans.key_starts is None else None
    if offsets is None:
        out, lse = attend_any_width(_OP, HEADS_LAST, tensors[0], tensors[1], tensors[2], pattern, s_aux is not None)
    elif position_bias is not None:
        raise UnsupportedError(f'{_OP} cannot add a position bias to packed sequences. Use "sdpa" or "eager".')
    else:
        q, k, v = [each.flatten(0, 1) for each in tensors]
        pattern = packed(_OP, pattern, offsets[0].to(q.device).int(), offsets[1].to(q.device).int(), *offsets[2:])
        out, lse = attend_any_width(_OP, PACKED, q, k, v, pattern, s_aux is not None)
        out = out.unflatten(0, tensors[0].shape[:2])
        lse = None if lse is None else lse.unflatten(1, out.shape[:2]).transpose(0, 1)
    if s_aux is not None:
        # A sink is one more key, whose value is zero.
        out = (out * torch.sigmoid(lse - s_aux.float().view(-1, 1)).transpose(1, 2)[..., None]).to(out.dtype)
    return out.contiguous(), None


def _within(spans: MaskSpans, pattern: Pattern, device: torch.device) -> Pattern:
    if spans.key_starts is None or spans.key_ends is None:
        return pattern
    starts = spans.key_starts.to(device)
    ends = spans.key_ends.to(device)
    pattern = pattern._replace(padding=starts, lengths=ends)
    return pattern._replace(query_starts=starts, query_ends=ends) if spans.are_also_queries else pattern


def _offsets_of(spans: MaskSpans, others: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, int, int] | None:
    """Of packed sequences, from the mask or else from a collator that flattens."""
    if spans.offsets is not None:
        return spans.offsets, spans.offsets, spans.longest, spans.longest
    given = [others.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
    return None if any([each is None for each in given]) else (given[0], given[1], given[2], given[3])  # type: ignore[return-value]  # noqa: C419


def _joined(
    mask: torch.Tensor | None, bias: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor
) -> torch.Tensor | None:
    if bias is None:
        return None if mask is None else mask[..., : key.shape[2]]
    bias = bias[..., : key.shape[2]].to(query.dtype)
    if mask is None:
        return bias
    return bias.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
