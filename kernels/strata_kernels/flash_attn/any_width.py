"""The shipped attention for head dims that it does not take as they are."""

from typing import Any

import torch

from strata_kernels.ops._attention.attending import HEADS_FIRST, HEADS_LAST, PACKED, TensorLayout, attend
from strata_kernels.ops._attention.pattern import RUN, Pattern, scale_of
from strata_kernels.ops._checks import check_devices
from strata_kernels.ops._repeating import repeated

_LAYOUTS = {each.axes: each for each in (HEADS_FIRST, HEADS_LAST, PACKED)}


def attend_any_width(
    op: str,
    layout: TensorLayout,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    pattern: Pattern,
    wants_lse: bool = False,
) -> tuple[torch.Tensor, Any]:
    """Zeros fill q, k and v up to one multiple of 8. v may have a width of its own, which is then the result's."""
    check_devices(op, q=q, k=k, v=v)
    width = v.shape[-1]
    widest = max(q.shape[-1], width)
    if q.shape[-1] == k.shape[-1] and (q.shape[-1] != width or width % RUN):
        pattern = pattern._replace(scale=scale_of(pattern, q))
        q, k, v = [torch.nn.functional.pad(each, (0, widest + -widest % RUN - each.shape[-1])) for each in (q, k, v)]
    out, *lse = _attention(op, layout.axes, q, k, v, wants_lse, *pattern)
    return out if out.shape[-1] == width else out[..., :width], lse[0] if wants_lse else None


@repeated
def _attention(
    op: str, axes: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, wants_lse: bool, *pattern: Any
) -> tuple[torch.Tensor, ...]:
    """Its arguments are only tensors, numbers and text, so that a later call like this one is served from C."""
    out, lse = attend(op, _LAYOUTS[axes], q, k, v, Pattern(*pattern), wants_lse=wants_lse)
    return (out, lse) if wants_lse else (out,)
