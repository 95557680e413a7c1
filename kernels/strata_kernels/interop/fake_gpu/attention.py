"""Runs `scaled_dot_product_attention` with the fake card's choice of kernel, while torch.compile traces."""

from typing import Any

import torch
from torch._export.utils import _get_decomp_for_cia
from torch.fx.experimental.symbolic_shapes import statically_known_true

from strata_kernels.interop.attention_choice import choose_kernel
from strata_kernels.interop.patches import Patches
from strata_kernels.runtime.driver import Device

_aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MASK_ALIGNMENT = 8
_LEAST_FP16 = -65504.0


def choose_attention_as(card: Device, patches: Patches) -> None:
    op = _aten.scaled_dot_product_attention.default
    before = dict(op.py_kernels)

    def attention(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        if not query.is_cuda:
            return op._op_dk(
                _COMPOSITE, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        kernel = choose_kernel(card.number, query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        return _run(kernel, (query, key, value), attn_mask, dropout_p, is_causal, scale, enable_gqa)

    # Inductor may copy this into its table of decompositions, where a graph's proof must see what a real GPU has.
    vars(attention)["__wrapped__"] = _get_decomp_for_cia(op)

    def install(kernels: dict[Any, Any]) -> None:
        op.py_kernels = kernels
        op._dispatch_cache.clear()

    install(before | {_COMPOSITE: attention})
    patches.on_undo(lambda: install(before))


def _run(
    kernel: str, tensors: Any, mask: Any, dropout: float, is_causal: bool, scale: float | None, is_grouped: bool
) -> Any:
    query, key, _ = tensors
    keeps_sums = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if mask is not None and mask.dtype == torch.bool:
        # Each step is torch's own, in its order, since a graph is served only if it is the same node for node.
        masked = _LEAST_FP16 if kernel == "cudnn" and torch.__version__ < "2.12" else -torch.inf
        mask = torch.where(mask, 0.0, torch.scalar_tensor(masked, dtype=query.dtype, device=mask.device))
    if kernel == "cudnn":
        return _aten._scaled_dot_product_cudnn_attention(*tensors, mask, keeps_sums, dropout, is_causal, scale=scale)[0]
    if kernel == "flash":
        width = query.size(-1)
        padded = [torch.nn.functional.pad(each, (0, -width % 8)) if width % 8 else each for each in tensors]
        scale = width**-0.5 if scale is None else scale
        return _aten._scaled_dot_product_flash_attention(*padded, dropout, is_causal, scale=scale)[0][..., :width]
    if kernel == "math":
        return _aten._scaled_dot_product_attention_math(
            *tensors, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
        )[0]
    if mask is not None:
        if not all(statically_known_true(stride % _MASK_ALIGNMENT == 0) for stride in mask.stride()[:-1]):
            length = mask.size(-1)
            mask = torch.nn.functional.pad(mask, (0, _MASK_ALIGNMENT - length % _MASK_ALIGNMENT))[..., :length]
        mask = mask.expand(*query.shape[:3], key.size(2))
    return _aten._scaled_dot_product_efficient_attention(*tensors, mask, keeps_sums, dropout, is_causal, scale=scale)[0]
