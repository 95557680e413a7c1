"""Turns transformers' usual masks into each sequence's start and end, which take no quadratic memory or time."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class MaskSpans:
    """What a layer gets in place of a mask."""

    causal: bool = False
    behind: int | None = None
    ahead: int | None = None
    key_starts: torch.Tensor | None = None
    key_ends: torch.Tensor | None = None
    are_also_queries: bool = False  # so the padding's own rows are left out, and get zeros
    offsets: torch.Tensor | None = None  # of packed sequences, counted through the whole batch
    longest: int = 0

    ndim = 4  # so that transformers takes it for a finished mask


def mask_or_spans(**request: Any) -> MaskSpans | torch.Tensor | None:
    """For `AttentionMaskInterface`. A mask that spans cannot describe is made whole, as for torch's attention."""
    from transformers.masking_utils import sdpa_mask

    if isinstance(given := request.get("attention_mask"), MaskSpans):
        return given
    spans = None if torch.compiler.is_compiling() else _spans_for(**request)
    return spans or sdpa_mask(**request)


def _spans_for(
    *,
    mask_function: Callable[..., Any],
    kv_length: int,
    q_length: int | None = None,
    q_offset: Any = None,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    **_: Any,
) -> MaskSpans | None:
    spans = _described(mask_function)
    if not spans or q_length is None:
        return None
    has_window = spans.behind is not None or spans.ahead is not None
    is_aligned = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    if (spans.causal or has_window) and not is_aligned:
        return None
    present = None if attention_mask is None else attention_mask[:, kv_offset : kv_offset + kv_length].bool()
    if present is not None and present.shape[1] != kv_length:
        return None
    if present is None or present.all():
        needs_mask = has_window or spans.offsets is not None or (spans.causal and q_length not in (1, kv_length))
        return spans if needs_mask else None

    starts = present.int().argmax(1).int()
    ends = starts + present.sum(1, dtype=torch.int32)
    places = torch.arange(kv_length, device=present.device)
    if spans.offsets is not None or not present.equal((places >= starts[:, None]) & (places < ends[:, None])):
        return None
    if not (spans.causal or has_window) or (ends == kv_length).all():
        return replace(spans, key_starts=starts, key_ends=ends)
    return replace(spans, key_starts=starts, key_ends=ends, are_also_queries=True) if q_length == kv_length else None


def _described(mask_function: Callable[..., Any]) -> MaskSpans | None:
    """None unless each of the functions that it joins is one that we know."""
    spans = MaskSpans()
    for name, held in _parts(mask_function):
        if name == "causal_mask_function":
            spans = replace(spans, causal=True)
        elif name == "sliding_window_overlay" and spans.behind is None:
            spans = replace(spans, behind=held["sliding_window"] - 1)
        elif name == "sliding_window_bidirectional_overlay" and spans.behind is None:
            spans = replace(spans, behind=held["sliding_window"], ahead=held["sliding_window"])
        elif name == "packed_sequence_mask_function" and (held["packed_sequence_mask"].diff() >= 0).all():
            numbers = held["packed_sequence_mask"]
            is_first = numbers.diff(prepend=numbers[:, :1] - 1) != 0
            offsets = torch.nn.functional.pad(is_first.flatten().nonzero()[:, 0], (0, 1), value=numbers.numel())
            spans = replace(spans, offsets=offsets.int(), longest=int(offsets.diff().max()))
        elif name != "bidirectional_mask_function":
            return None
    return spans


def _parts(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """The name of each function of transformers that is or made a part of this one, and what that part holds."""
    if not inspect.isfunction(function) or function.__module__ != "transformers.masking_utils":
        yield "", {}
        return
    name = function.__qualname__.partition(".")[0]
    held = inspect.getclosurevars(function).nonlocals
    if name == "and_masks":
        for each in held["mask_functions"]:
            yield from _parts(each)
    else:
        yield name, held
