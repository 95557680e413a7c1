"""Checks and launches `int8_linear`."""

from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.ops import _product, _wheel
from strata_kernels.ops._checks import check_form, check_tensors
from strata_kernels.ops._linear import gradients
from strata_kernels.ops._repeating import repeated
from strata_kernels.ops._torch_op import TorchOp, with_autocast
from strata_kernels.ops._wheel import Config

_NAME = "int8_linear"
MAX_DEPTH = (2**31 - 1) // (127 * 128)


@repeated
def int8_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """`linear` with an int8 weight (N, K), whose row n is worth its bytes * scales[n]. scales is float32.

    Each row of x is rounded to int8, with its largest magnitude at 127. The sums are exact.
    """
    x, bias = with_autocast(x, bias)
    check_tensors(_NAME, x=x, weight=weight, scales=scales, bias=bias, out=out, workspace=workspace)
    _check_weight(x, weight)
    if scales is None:
        raise LaunchError(f"{_NAME}: scales is None. Pass one torch.float32 for each row of the weight.")
    check_form(_NAME, "scales", scales, torch.float32, weight.shape[:1])
    return gradients.multiply(_FORMAT, x, (weight, scales), bias, out, workspace, config=config)


def int8_linear_workspace_size(
    x: torch.Tensor, weight: torch.Tensor, *, minimum: bool = False, config: Config | None = None
) -> int:
    """The bytes of workspace with which `int8_linear` takes x in one piece, or the fewest that it accepts."""
    check_tensors(_NAME, x=x, weight=weight)
    _check_weight(x, weight)
    return _product.workspace_size(_choose_variant(x, weight, config), x, minimum=minimum)


def _check_weight(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] > MAX_DEPTH:
        raise LaunchError(
            f"{_NAME}: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. "
            f"They must be (..., K) and (N, K), with K at most {MAX_DEPTH}, so that no sum overflows int32."
        )
    check_form(_NAME, "weight", weight, torch.int8, (weight.shape[0], x.shape[-1]))
    if weight.shape[1] > 1 and weight.stride(1) != 1:
        raise LaunchError(f"{_NAME}: weight has strides {weight.stride()}. Make it contiguous once, as you load it.")


def _choose_variant(x: torch.Tensor, weight: torch.Tensor, config: Config | None, *out: torch.Tensor) -> Variant:
    with_tma = _product.with_tma(_NAME, x, weight, config, weight, *out)
    return _product.choose_variant(_NAME, x, len(weight), config, with_tma)


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    config: Config | None,
) -> None:
    biases, bias_step = _wheel.optional(bias, x.dtype, x.device)

    def plain(part: _product.Part) -> tuple[Any, ...]:
        _, rows, row_scales, result = part
        strides = rows.stride(0), weight.stride(0), result.stride(0), scales.stride(0), bias_step
        return rows, weight, row_scales, scales, biases, result, len(rows), *weight.shape, *strides

    variant = _choose_variant(x, weight, config, out)
    _product.check_memory(_NAME, variant, x, out, workspace, weight=weight, scales=scales, bias=bias)
    arguments = _product.tma_arguments(weight, bias, scales) if _product.uses_tma(variant) else plain
    _product.multiply(variant, x, out, workspace, config, arguments)


def _columns(first: int, end: int, dtype: torch.dtype, weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (weight[:, first:end] * scales[:, None]).to(dtype)


_FORMAT = gradients.WeightFormat(TorchOp(_NAME, _launch), _columns)
