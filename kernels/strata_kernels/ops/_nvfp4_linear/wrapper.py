"""Checks and launches `nvfp4_linear`."""

from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _product, _wheel
from strata_kernels.ops._checks import check_tensors
from strata_kernels.ops._linear import gradients
from strata_kernels.ops._linear.decoding import decoded_parts, decoded_size
from strata_kernels.ops._repeating import empty, launch, repeated
from strata_kernels.ops._rows import divide_up
from strata_kernels.ops._torch_op import TorchOp, with_autocast
from strata_kernels.ops._wheel import Config

_NAME = "nvfp4_linear"
BLOCK = 16


@repeated
def nvfp4_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    block_scales: torch.Tensor,
    tensor_scale: torch.Tensor | float = 1.0,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """`linear` with NVFP4 weights, each worth its E2M1 code * its block's scale * tensor_scale.

    weight is (N, K/2) bytes with the even column in the low half. block_scales is (N, K/16) in float8_e4m3fn, not
    swizzled. tensor_scale is a number, or one float32 on the GPU.
    """
    x, bias = with_autocast(x, bias)
    scale, fixed_scale = (None, tensor_scale) if isinstance(tensor_scale, (int, float)) else (tensor_scale, 1.0)
    check_tensors(
        _NAME,
        x=x,
        weight=weight,
        block_scales=block_scales,
        tensor_scale=scale,
        bias=bias,
        out=out,
        workspace=workspace,
    )
    _check_shapes(x, weight)
    columns = weight.shape[0]
    depth = x.shape[-1]
    codes = _as_bytes("weight", weight, "torch.float4_e2m1fn_x2", (columns, depth // 2))
    scales = _as_bytes("block_scales", block_scales, "torch.float8_e4m3fn", (columns, depth // BLOCK))
    if scale is not None and (scale.dtype != torch.float32 or scale.numel() != 1):
        raise LaunchError(
            f"{_NAME}: tensor_scale is {scale.dtype} of shape {tuple(scale.shape)}. Pass a number or one torch.float32."
        )
    return gradients.multiply(
        _FORMAT, x, (codes, scales, scale, float(fixed_scale)), bias, out, workspace, config=config
    )


def nvfp4_linear_workspace_size(
    x: torch.Tensor, weight: torch.Tensor, *, minimum: bool = False, config: Config | None = None
) -> int:
    """As `linear_workspace_size`. On sm90, a large product is quicker with room to decode the weight into."""
    check_tensors(_NAME, x=x, weight=weight)
    _check_shapes(x, weight)
    if not (minimum or config) and _product.with_tma("linear", x, weight, None, x):
        return decoded_size(x, len(weight))
    return _product.workspace_size(_product.choose_variant(_NAME, x, len(weight), config), x, minimum=minimum)


def _check_shapes(x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] % BLOCK:
        raise LaunchError(
            f"{_NAME}: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. "
            f"They must be (..., K) and (N, K/2), with K a multiple of {BLOCK}."
        )


def _as_bytes(name: str, tensor: torch.Tensor, dtype: str, shape: tuple[int, int]) -> torch.Tensor:
    # By name, because older releases of torch have no fp4 dtype.
    if str(tensor.dtype) not in ("torch.uint8", dtype) or tensor.shape != shape:
        raise LaunchError(
            f"{_NAME}: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}. "
            f"It must be {dtype} or torch.uint8, of shape {shape}."
        )
    if not tensor.is_contiguous():
        raise LaunchError(f"{_NAME}: {name} has strides {tensor.stride()}. Make it contiguous once, as you load it.")
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def _launch(
    x: torch.Tensor,
    weight: torch.Tensor,
    block_scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    fixed_scale: float,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    config: Config | None,
) -> None:
    if weight.data_ptr() % 8:
        raise LaunchError(f"{_NAME}: weight must start at a multiple of 8 bytes. Clone it once, as you load it.")
    biases, bias_step = _wheel.optional(bias, x.dtype, x.device)
    scale = _wheel.null(torch.float32, x.device) if tensor_scale is None else tensor_scale

    def arguments(part: _product.Part) -> tuple[Any, ...]:
        tensors = part.rows, weight, block_scales, scale, biases, part.facts, part.source, part.out
        strides = *part.rows.stride(), *part.source.stride(), part.out.stride(0), bias_step
        return *tensors, *part.out.shape, part.rows.shape[1], *strides, int(tensor_scale is not None), fixed_scale

    inputs = {"weight": weight, "block_scales": block_scales, "tensor_scale": tensor_scale, "bias": bias}
    variant = _product.choose_variant(_NAME, x, weight.shape[0], config)
    _product.check_memory(_NAME, variant, x, out, workspace, **inputs)
    has_room = workspace is None or workspace.nbytes >= decoded_size(x, len(weight), minimum=True)
    if config or not has_room or not (with_tma := _product.with_tma("linear", x, weight, None, x, out)):
        _product.multiply(variant, x, out, workspace, config, arguments)
        return
    room = empty(x, (decoded_size(x, len(weight)),), torch.uint8) if workspace is None else workspace
    scales = None if tensor_scale is None else tensor_scale.view(()).expand(len(weight))
    for part, dense in decoded_parts(x, len(weight), room):
        _decode(weight[part], block_scales[part], dense, None)
        product = _product.tma_arguments(dense, None if bias is None else bias[part], scales, fixed_scale)
        _product.multiply(with_tma[0], x, out[..., part], None, None, product)


def _decode(weight: torch.Tensor, block_scales: torch.Tensor, out: torch.Tensor, _: None) -> None:
    if out.numel():
        launch("nvfp4_decode", _decoding_grid, weight, block_scales, out, out.numel() // BLOCK)


def _decoding_grid(values: Config) -> tuple[int]:
    return (divide_up(values["count"], values["BLOCKS"]),)


def _columns(
    first: int,
    end: int,
    dtype: torch.dtype,
    weight: torch.Tensor,
    block_scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    fixed_scale: float,
) -> torch.Tensor:
    dense = empty(weight, (len(weight), end - first), dtype)
    codes = weight[:, first // 2 : end // 2].contiguous()
    _DECODE(codes, block_scales[:, first // BLOCK : end // BLOCK].contiguous(), dense)
    return dense * fixed_scale if tensor_scale is None else (dense * tensor_scale.view(1)).to(dtype)


_DECODE = TorchOp("nvfp4_decode", _decode)
_FORMAT = gradients.WeightFormat(TorchOp(_NAME, _launch), _columns)
