"""Checks and launches `rms_norm`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_apart, check_form, check_out, check_tensors
from strata_kernels.ops._repeating import empty, launch, repeated
from strata_kernels.ops._rms_norm.gradients import gradients_of
from strata_kernels.ops._rows import as_matrix, divide_up, matrix_pairs
from strata_kernels.ops._torch_op import TorchOp, wants_gradient
from strata_kernels.ops._wheel import Config

_DEFAULT_EPS = torch.finfo(torch.float32).eps


@repeated
def rms_norm(
    x: torch.Tensor,
    normalized_shape: Sequence[int] | int,
    weight: torch.Tensor | None = None,
    eps: float | None = None,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """x / sqrt(mean(x**2) + eps) * weight over the last dimensions, in fp32 and rounded once.

    eps defaults to float32's epsilon, as in torch. `out` may be x itself.
    """
    if isinstance(normalized_shape, torch.Tensor):
        raise LaunchError("rms_norm: as in torch, the shape comes second. Call rms_norm(x, weight.shape, weight, eps).")
    check_tensors("rms_norm", x=x, weight=weight, out=out)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise LaunchError(f"rms_norm: x has shape {tuple(x.shape)}, which must end with normalized_shape, {shape}.")
    check_form("rms_norm", "weight", weight, x.dtype, x.shape[-len(shape) :])
    epsilon = _DEFAULT_EPS if eps is None else float(eps)
    if wants_gradient("rms_norm", out, x, weight):
        return _Normalization.apply(x.view_as(x), weight, len(shape), epsilon, config)
    return _normalize(x, weight, len(shape), epsilon, out, config)


def _normalize(
    x: torch.Tensor, weight: torch.Tensor | None, dims: int, eps: float, out: torch.Tensor | None, config: Config | None
) -> torch.Tensor:
    rows = _flat(x, dims)
    gains = None if weight is None else _flat(weight, dims)
    if out is None:
        out = empty(x, x.shape)
        _OP(as_matrix(rows), gains, eps, as_matrix(_flat(out, dims)), config=config)
    else:
        check_out("rms_norm", out, x.dtype, x.shape)
        if dims > 1 and not out.is_contiguous():
            raise LaunchError("rms_norm: over several dimensions, out must be contiguous.")
        _OP(rows, gains, eps, _flat(out, dims), config=config)
    return out


class _Normalization(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, weight: torch.Tensor | None, dims: int, eps: float, config: Config | None
    ) -> torch.Tensor:
        context.save_for_backward(x, weight)
        context.dims = dims
        context.eps = eps
        return _normalize(x, weight, dims, eps, None, config)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = context.saved_tensors
        found = gradients_of(x, weight, gradient, context.dims, context.eps, for_weight=context.needs_input_grad[1])
        return *found, None, None, None


def _flat(tensor: torch.Tensor, dims: int) -> torch.Tensor:
    return tensor if dims == 1 else tensor.flatten(-dims)


def _launch(x: torch.Tensor, weight: torch.Tensor | None, eps: float, out: torch.Tensor, config: Config | None) -> None:
    in_place = x.data_ptr() == out.data_ptr() and x.stride() == out.stride()
    check_apart("rms_norm", "out", out, x=None if in_place else x, weight=weight)
    variant = _wheel.with_config(_candidates(x.shape[-1], x.dtype, x.device), config, x.device)
    keywords = _wheel.launch_keywords(variant.constants, config)
    if not out.numel():
        return
    gains, gain_step = (_wheel.null(x.dtype, x.device), 1) if weight is None else (weight, weight.stride(0))
    for rows, result in matrix_pairs(x, out):
        strides = *rows.stride(), gain_step, result.stride(0)
        launch("rms_norm", _grid, rows, gains, result, *rows.shape, *strides, eps, int(weight is not None), **keywords)


@functools.lru_cache(maxsize=256)
def _candidates(columns: int, dtype: torch.dtype, device: torch.device) -> tuple[Variant, ...]:
    """The narrowest variant that holds a whole row comes first, or if none does, the widest."""

    def misfit(variant: Variant) -> tuple[bool, int]:
        return variant.constants["BN"] < columns, abs(variant.constants["BN"] - columns)

    return tuple(sorted(_wheel.variants("rms_norm", dtype, device), key=misfit))


def _grid(values: Config) -> tuple[int]:
    return (divide_up(values["M"], values["BM"]),)


_OP = TorchOp("rms_norm", _launch)
