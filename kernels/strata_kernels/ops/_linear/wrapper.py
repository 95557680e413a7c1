"""Checks the arguments of `linear`."""

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _product
from strata_kernels.ops._checks import check_form, check_tensors
from strata_kernels.ops._linear.gradients import WeightFormat, multiply
from strata_kernels.ops._linear.launching import LINEAR
from strata_kernels.ops._repeating import repeated
from strata_kernels.ops._torch_op import with_autocast
from strata_kernels.ops._wheel import Config


@repeated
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
    x, weight, bias = with_autocast(x, weight, bias)
    check_tensors("linear", x=x, weight=weight, bias=bias, out=out, workspace=workspace)
    _check_weight(x, weight)
    return multiply(_FORMAT, x, (weight,), bias, out, workspace, config=config)


def linear_workspace_size(
    x: torch.Tensor, weight: torch.Tensor, *, minimum: bool = False, config: Config | None = None
) -> int:
    """The bytes of workspace with which `linear` takes x in one piece, or with `minimum` the fewest that it accepts.

    It is 0 except for bf16 on tensor cores that lack bf16.
    """
    check_tensors("linear", x=x, weight=weight)
    _check_weight(x, weight)
    variant = _product.choose_variant("linear", x, len(weight), config, _product.with_tma("linear", x, weight, config))
    return _product.workspace_size(variant, x, minimum=minimum)


def _check_weight(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2:
        raise LaunchError(
            f"linear: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. They must be (..., K) and (N, K)."
        )
    check_form("linear", "weight", weight, x.dtype, (weight.shape[0], x.shape[-1]))


def _columns(first: int, end: int, dtype: torch.dtype, weight: torch.Tensor) -> torch.Tensor:
    return weight[:, first:end]


_FORMAT = WeightFormat(LINEAR, _columns)
