"""Puts a matrix product into autograd. Its gradients are products of `linear` too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from strata_kernels.ops import _product
from strata_kernels.ops._checks import ALIGNMENT
from strata_kernels.ops._linear.decoding import lines_at_once
from strata_kernels.ops._linear.launching import LINEAR
from strata_kernels.ops._rows import as_matrix
from strata_kernels.ops._torch_op import TorchOp, apart, joined, once_differentiable, wants_gradient, without_gradient
from strata_kernels.ops._wheel import Config


class WeightFormat(NamedTuple):
    op: TorchOp
    columns: Callable[..., torch.Tensor]  # takes the first column, the end, a dtype and the op's weights


def multiply(
    kind: WeightFormat,
    x: torch.Tensor,
    weights: tuple[Any, ...],
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    *workspace: torch.Tensor | None,
    config: Config | None = None,
) -> torch.Tensor:
    """`weights` is the weight, and then what decodes it. That has no gradient."""
    tensors = [each for each in (x, *weights, bias) if isinstance(each, torch.Tensor)]
    if not wants_gradient(kind.op.name, out, *tensors):
        return _product.call(kind.op, x, weights, bias, out, *workspace, config=config)
    if wants_gradient(kind.op.name, None, *[each for each in weights[1:] if isinstance(each, torch.Tensor)]):
        result = _product.call(kind.op, x, weights, bias, None, *workspace, config=config)
        return without_gradient(f"{kind.op.name} with respect to its scales", result, *tensors)
    # A view, because torch.compile refuses one tensor given twice.
    return _Multiplication.apply(x.view_as(x), weights[0], bias, weights[1:], kind, workspace, config)


class _Multiplication(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        decoding: tuple[Any, ...],
        kind: WeightFormat,
        workspace: tuple[torch.Tensor | None, ...],
        config: Config | None,
    ) -> torch.Tensor:
        tensors, context.numbers = apart((weight, *decoding))
        context.save_for_backward(x if context.needs_input_grad[1] else None, *tensors)
        context.kind = kind
        context.depth = x.shape[-1]
        return _product.call(kind.op, x, (weight, *decoding), bias, None, *workspace, config=config)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, *tensors = context.saved_tensors
        rows = as_matrix(gradient)
        x_grad = weight_grad = bias_grad = None
        if context.needs_input_grad[0]:
            x_grad = _times_weight(rows, context.kind, joined(tensors, context.numbers), context.depth)
            x_grad = x_grad.view(*gradient.shape[:-1], context.depth)
        if context.needs_input_grad[1]:
            weight_grad = _times_transposed(_dense_rows(rows.T), as_matrix(x).T)
        if context.needs_input_grad[2]:
            bias_grad = rows.sum(0, dtype=torch.float32).to(rows.dtype)
        return x_grad, weight_grad, bias_grad, None, None, None, None


def _times_weight(rows: torch.Tensor, kind: WeightFormat, weights: list[Any], depth: int) -> torch.Tensor:
    """Some columns at a time, so that a large weight is never decoded whole."""
    step = lines_at_once(rows.shape[1] * rows.itemsize)
    left = _dense_rows(rows)
    parts = [
        _times_transposed(left, kind.columns(first, min(first + step, depth), rows.dtype, *weights).T)
        for first in range(0, max(depth, 1), step)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _times_transposed(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return _product.call(LINEAR, left, (_dense_rows(right),), None, None, None)


def _dense_rows(matrix: torch.Tensor) -> torch.Tensor:
    """As the fast variants need them. Zeros at their ends change no sum."""
    missing = -matrix.shape[1] % ALIGNMENT
    return (torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix).contiguous()
