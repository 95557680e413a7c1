"""Checks and launches `linear`."""

from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.ops import _product, _wheel
from strata_kernels.ops._checks import check_form, check_out, check_tensors
from strata_kernels.ops._rows import as_matrix, is_describable, matrix_pairs
from strata_kernels.ops._torch_op import TorchOp, wants_gradient, without_gradient
from strata_kernels.ops._wheel import Config
from strata_kernels.runtime.launching.descriptors import Descriptor

# Encoding descriptors takes the host tens of microseconds, so they serve only work that takes the GPU longer.
_TMA_MIN_PRODUCTS = 2**36


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, summed in fp32 and rounded once. x is (..., K), weight (N, K) and bias (N,).

    Given `out` and `workspace`, it allocates nothing. `config` forces one of the tiles in this GPU's wheel.
    """
    check_tensors("linear", x=x, weight=weight, bias=bias, out=out, workspace=workspace)
    _check_weight(x, weight)
    check_form("linear", "bias", bias, x.dtype, weight.shape[:1])
    shape = (*x.shape[:-1], weight.shape[0])
    tracked = wants_gradient("linear", out, x, weight, bias)
    if out is None:
        out = x.new_empty(shape)
        _OP(as_matrix(x), weight, bias, as_matrix(out), workspace, config=config)
    else:
        check_out("linear", out, x.dtype, shape)
        _OP(x, weight, bias, out, workspace, config=config)
    return without_gradient("linear", out, x, weight, bias) if tracked else out


def linear_workspace_size(
    x: torch.Tensor, weight: torch.Tensor, *, minimum: bool = False, config: Config | None = None
) -> int:
    """The bytes of workspace with which `linear` takes x in one piece, or with `minimum` the fewest that it accepts.

    It is 0 except for bf16 on tensor cores that lack bf16.
    """
    check_tensors("linear", x=x, weight=weight)
    _check_weight(x, weight)
    variant = _product.choose_variant("linear", x, len(weight), config, _wheel.built("linear_tma", x.dtype, x.device))
    return _product.workspace_size(variant, x, minimum=minimum)


def _check_weight(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2:
        raise LaunchError(
            f"linear: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. They must be (..., K) and (N, K)."
        )
    check_form("linear", "weight", weight, x.dtype, (weight.shape[0], x.shape[-1]))


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    config: Config | None,
) -> None:
    variant = _choose_variant(x, weight, out, config)
    _product.check_memory("linear", variant, x, out, workspace, weight=weight, bias=bias)
    biases, bias_step = (_wheel.null(x.dtype, x.device), -1) if bias is None else (bias, bias.stride(0))

    def arguments(rows: torch.Tensor, shifts: torch.Tensor, result: torch.Tensor) -> tuple[Any, ...]:
        strides = *rows.stride(), *weight.stride(), result.stride(0), bias_step
        return rows, weight, biases, shifts, result, rows.shape[0], *weight.shape, *strides

    if variant.kernel == "linear":
        _product.multiply(variant, x, out, workspace, config, arguments)
        return
    for rows, result in matrix_pairs(x, out):
        programs = min(_product.count_tiles(len(rows), len(weight), variant.config), _wheel.sm_count(x.device))
        _wheel.cache().kernel("linear_tma")[(programs,)](
            *(Descriptor(rows), Descriptor(weight), biases, Descriptor(result), len(rows), *weight.shape, bias_step),
            BATCH="huge",
            **({"config": dict(config)} if config else {}),
        )


def _choose_variant(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, config: Config | None) -> Variant:
    is_huge = x.numel() * weight.shape[0] >= _TMA_MIN_PRODUCTS and min(x.shape[:-1].numel(), len(weight)) >= 256
    with_tma = _wheel.built("linear_tma", x.dtype, x.device) if is_huge or config else ()
    # Rows of whole 16-byte units, so that TMA's last store ends where the row does.
    if with_tma and (len(weight) % 8 or not all(map(is_describable, (x, weight, out)))):
        with_tma = ()
    if with_tma and not config:
        return with_tma[0]
    return _product.choose_variant("linear", x, weight.shape[0], config, with_tma)


_OP = TorchOp("linear", "Tensor x, Tensor weight, Tensor? bias, Tensor(a!) out, Tensor(b!)? workspace", _launch)
