"""Checks and launches `dequantize`."""

import enum

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _wheel
from strata_kernels.ops._dequantize.formats import FORMATS, check_rows, format_name
from strata_kernels.ops._repeating import empty, launch, repeated
from strata_kernels.ops._rows import as_matrix, divide_up, span
from strata_kernels.ops._torch_op import TorchOp

_NAME = "dequantize"
_KINDS = (torch.float16, torch.bfloat16, torch.float32)  # as in kernel.cu
_THREADS = 128
_MOST_UNIT_WEIGHTS = 64


@repeated
def dequantize(weight: torch.Tensor, quant_type: str | enum.Enum, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    """The values of GGUF rows of shape (..., bytes of a row). In float32 they are those of `gguf.dequantize`."""
    name = format_name(_NAME, quant_type)
    block = FORMATS[name]
    if not isinstance(weight, torch.Tensor) or weight.device.type != _wheel.DEVICE_TYPE:
        raise LaunchError(f"{_NAME}: weight must be a torch tensor on a GPU. Move it to one.")
    if weight.dtype != torch.uint8 or not weight.dim() or weight.shape[-1] % block.size:
        raise LaunchError(
            f"{_NAME}: weight is {weight.dtype} of shape {tuple(weight.shape)}. "
            f"It must be torch.uint8, and a row of {name} has a multiple of {block.size} bytes."
        )
    if dtype not in _KINDS:
        raise LaunchError(f"{_NAME}: dtype is {dtype}. Ask for torch.float16, torch.bfloat16 or torch.float32.")
    out = empty(weight, (*weight.shape[:-1], weight.shape[-1] // block.size * block.weights), dtype)
    _OP(as_matrix(weight), name, as_matrix(out))
    return out


def decoded_columns(first: int, end: int, dtype: torch.dtype, weight: torch.Tensor, quant_type: str) -> torch.Tensor:
    block = FORMATS[quant_type]
    part = weight[:, first // block.weights * block.size : end // block.weights * block.size]
    return dequantize(part, quant_type, dtype)


def decode(weight: torch.Tensor, quant_type: str, out: torch.Tensor, _: None = None) -> None:
    """`out` is contiguous and aligned."""
    if not out.numel():
        return
    check_rows(_NAME, weight, quant_type)
    block = FORMATS[quant_type]
    row_units = out.shape[1] // min(block.weights, _MOST_UNIT_WEIGHTS)
    units = len(out) * row_units
    numbers = weight.stride(0), span(weight), units, row_units, _KINDS.index(out.dtype)
    launch(_NAME, (divide_up(units, _THREADS),), weight, out.view(torch.uint8), *numbers, FORMAT=block.number)


_OP = TorchOp(_NAME, decode)
