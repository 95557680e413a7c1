"""Launches `linear`."""

from typing import Any

import torch

from strata_kernels.format.entries import Variant
from strata_kernels.ops import _product, _wheel
from strata_kernels.ops._torch_op import TorchOp
from strata_kernels.ops._wheel import Config


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    config: Config | None,
) -> None:
    variant = choose_variant(x, weight, out, config)
    _product.check_memory("linear", variant, x, out, workspace, weight=weight, bias=bias)
    _product.multiply(variant, x, out, workspace, config, arguments_of(variant, weight, bias))


def choose_variant(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, config: Config | None) -> Variant:
    with_tma = _product.with_tma("linear", x, weight, config, x, weight, out)
    return _product.choose_variant("linear", x, len(weight), config, with_tma)


def arguments_of(variant: Variant, weight: torch.Tensor, bias: torch.Tensor | None) -> _product.Arguments:
    biases, bias_step = _wheel.optional(bias, weight.dtype, weight.device)

    def arguments(part: _product.Part) -> tuple[Any, ...]:
        tensors = part.rows, weight, biases, part.facts, part.source, part.out
        strides = *part.rows.stride(), *part.source.stride(), *weight.stride(), part.out.stride(0), bias_step
        return *tensors, len(part.rows), *weight.shape, *strides

    return _product.tma_arguments(weight, bias) if _product.uses_tma(variant) else arguments


LINEAR = TorchOp("linear", _launch)
