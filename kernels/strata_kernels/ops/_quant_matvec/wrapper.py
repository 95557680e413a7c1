"""Checks and launches `quant_matvec`."""

import ctypes
import enum
import functools
from typing import Any, NamedTuple

import torch

from strata_kernels.errors import DriverError, LaunchError, UnsupportedError
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_apart, check_form, check_out, check_tensors, span
from strata_kernels.ops._rows import as_matrix, matrix_pairs
from strata_kernels.ops._torch_op import TorchOp, wants_gradient, without_gradient

_NAME = "quant_matvec"
MAX_TOKENS = 8


class _Format(NamedTuple):
    weights: int  # in a block
    size: int  # of a block, in bytes
    alignment: int


_FORMATS = {"Q8_0": _Format(32, 34, 2), "Q4_K": _Format(256, 144, 16)}


class _Problem(ctypes.Structure):
    """`Problem` in kernel.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "weight", "bias", "out")),
        *((name, ctypes.c_int64) for name in ("x_stride", "x_step", "weight_stride", "weight_bytes")),
        *((name, ctypes.c_int64) for name in ("bias_step", "out_stride", "rows")),
        *((name, ctypes.c_int32) for name in ("columns", "tokens", "is_q4_k", "is_bf16")),
    )


def quant_matvec(
    x: torch.Tensor,
    weight: torch.Tensor,
    quant_type: str | enum.Enum,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ dequantize(weight).T + bias, for up to 8 tokens. x is rounded to 8 bits, with a scale for each 32 columns.

    x is (..., K). weight is (N, bytes of a row) in uint8, as a GGUF file holds it. quant_type is "Q8_0" or "Q4_K", or
    that member of `gguf.GGMLQuantizationType`.
    """
    check_tensors(_NAME, x=x, weight=weight, bias=bias, out=out)
    name = quant_type.name if isinstance(quant_type, enum.Enum) else quant_type
    if not isinstance(name, str) or name not in _FORMATS:
        raise UnsupportedError(f"{_NAME}: quant_type is {name!r}. Those built are {' and '.join(_FORMATS)}.")
    block = _FORMATS[name]
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] % block.weights:
        raise LaunchError(
            f"{_NAME}: x has shape {tuple(x.shape)} and weight {tuple(weight.shape)}. They must be (..., K) and "
            f"(N, bytes of a row), with K a multiple of {block.weights} for {name}."
        )
    check_form(_NAME, "weight", weight, torch.uint8, (weight.shape[0], x.shape[-1] // block.weights * block.size))
    check_form(_NAME, "bias", bias, x.dtype, weight.shape[:1])
    shape = (*x.shape[:-1], weight.shape[0])
    tracked = wants_gradient(_NAME, out, x, bias)
    if out is None:
        out = x.new_empty(shape)
        _OP(as_matrix(x), weight, name, bias, as_matrix(out))
    else:
        check_out(_NAME, out, x.dtype, shape)
        _OP(x, weight, name, bias, out)
    return without_gradient(_NAME, out, x, bias) if tracked else out


def _launch(
    x: torch.Tensor, weight: torch.Tensor, quant_type: str, bias: torch.Tensor | None, out: torch.Tensor, _: None
) -> None:
    if (tokens := x.shape[:-1].numel()) > MAX_TOKENS:
        raise LaunchError(
            f"{_NAME}: x holds {tokens} tokens, and the most is {MAX_TOKENS}. Pass them in several calls."
        )
    if x.shape[-1] >= 2**31:
        raise LaunchError(f"{_NAME}: x has {x.shape[-1]} columns, and they must number below 2**31.")
    check_apart(_NAME, "out", out, x=x, weight=weight, bias=bias)
    if not out.numel():
        return
    alignment = _FORMATS[quant_type].alignment
    if weight.numel() and (weight.stride(1) != 1 or (weight.data_ptr() | weight.stride(0)) % alignment):
        raise LaunchError(
            f"{_NAME}: each row of a {quant_type} weight must be dense and start at a multiple of {alignment} bytes. "
            "Copy it once, as you load it: weight.clone(memory_format=torch.contiguous_format)."
        )
    device = x.device
    function = _function(device)
    bias_address, bias_step = (None, 0) if bias is None else (bias.data_ptr(), bias.stride(0))
    # cudart launches on the thread's current device.
    with torch.cuda.device(device.index):
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        for rows, result in matrix_pairs(x, out):
            problem = _Problem(
                *(rows.data_ptr(), weight.data_ptr(), bias_address, result.data_ptr()),
                *(*rows.stride(), weight.stride(0), span(weight), bias_step, result.stride(0), weight.shape[0]),
                *(rows.shape[1], rows.shape[0], quant_type == "Q4_K", x.dtype == torch.bfloat16),
            )
            if error := function(problem, _wheel.sm_count(device), stream):
                raise DriverError(f"{_NAME} did not launch on {device}: {error.decode()}.")


@functools.cache
def _function(device: torch.device) -> Any:
    function = _wheel.cache().library(_NAME, device=device).strata_quant_matvec
    function.argtypes = ctypes.POINTER(_Problem), ctypes.c_int, ctypes.c_void_p
    function.restype = ctypes.c_char_p
    return function


_OP = TorchOp(_NAME, "Tensor x, Tensor weight, str quant_type, Tensor? bias, Tensor(a!) out", _launch)
