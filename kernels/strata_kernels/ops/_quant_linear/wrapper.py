"""Checks and launches `quant_linear`, which has no kernel of its own."""

import enum

import torch

from strata_kernels.ops import _product, _wheel
from strata_kernels.ops._checks import ALIGNMENT, check_apart, check_tensors, check_workspace
from strata_kernels.ops._dequantize.formats import check_rows, check_weight, format_name
from strata_kernels.ops._dequantize.wrapper import decode, decoded_columns
from strata_kernels.ops._linear import gradients
from strata_kernels.ops._linear import launching as linear
from strata_kernels.ops._linear.decoding import decoded_parts, decoded_size
from strata_kernels.ops._quant_matvec import wrapper as matvec
from strata_kernels.ops._repeating import empty, repeated
from strata_kernels.ops._rows import as_bytes, divide_up
from strata_kernels.ops._torch_op import TorchOp, with_autocast

_NAME = "quant_linear"
MAX_DP4A_TOKENS = 16


@repeated
def quant_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    quant_type: str | enum.Enum,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ dequantize(weight).T + bias, for GGUF weights and any number of tokens.

    Up to 16 tokens run as in `quant_matvec`. For more, the weight is decoded to x's type in the workspace, and
    multiplied as in `linear`.
    """
    x, bias = with_autocast(x, bias)
    check_tensors(_NAME, x=x, weight=weight, bias=bias, out=out, workspace=workspace)
    name = format_name(_NAME, quant_type)
    check_weight(_NAME, x, weight, name)
    return gradients.multiply(_FORMAT, x, (weight, name), bias, out, workspace)


def quant_linear_workspace_size(x: torch.Tensor, weight: torch.Tensor, *, minimum: bool = False) -> int:
    """The bytes of workspace with which `quant_linear` is quickest, or with `minimum` the fewest that it accepts."""
    check_tensors(_NAME, x=x, weight=weight)
    if x.shape[:-1].numel() <= MAX_DP4A_TOKENS:
        return 0
    return _staging_size(x, minimum) + decoded_size(x, len(weight), minimum=minimum)


def _staging_size(x: torch.Tensor, minimum: bool) -> int:
    """What `linear` needs for x, whichever tile it takes."""
    tallest = max(_wheel.variants("linear", x.dtype, x.device), key=lambda variant: variant.config["BM"])
    return divide_up(_product.workspace_size(tallest, x, minimum=minimum), ALIGNMENT) * ALIGNMENT


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    quant_type: str,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    _: None,
) -> None:
    least, best = (quant_linear_workspace_size(x, weight, minimum=minimum) for minimum in (True, False))
    check_apart(_NAME, "out", out, x=x, weight=weight, bias=bias)
    check_workspace(_NAME, workspace, least, x=x, out=out, weight=weight, bias=bias)
    if not out.numel():
        return
    check_rows(_NAME, weight, quant_type)
    if not least:
        matvec.multiply(x, weight, quant_type, bias, out)
        return
    memory = empty(x, (best,), torch.uint8) if workspace is None else as_bytes(workspace)
    boundary = _staging_size(x, minimum=len(memory) < best)
    for part, dense in decoded_parts(x, len(weight), memory[boundary:]):
        decode(weight[part], quant_type, dense)
        variant = linear.choose_variant(x, dense, out[..., part], None)
        arguments = linear.arguments_of(variant, dense, None if bias is None else bias[part])
        _product.multiply(variant, x, out[..., part], memory[:boundary], None, arguments)


_FORMAT = gradients.WeightFormat(TorchOp(_NAME, _launch), decoded_columns)
