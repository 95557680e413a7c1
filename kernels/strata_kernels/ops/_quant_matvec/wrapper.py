"""Checks and launches `quant_matvec`."""

import enum
import functools
from typing import Any, NamedTuple

import torch

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_apart, check_form, check_out, check_tensors, span
from strata_kernels.ops._rows import as_matrix, matrix_pairs
from strata_kernels.ops._torch_op import TorchOp, wants_gradient, without_gradient

_NAME = "quant_matvec"
MAX_TOKENS = 8
_ROWS_PER_WARP, _MAX_ROWS_PER_BLOCK = 2, 128  # as in kernel.cu
_SLICE_MULTIPLE = 2048  # one step of a warp through Q4_K, so that no lane idles in a whole slice


class _Format(NamedTuple):
    weights: int  # in a block
    size: int  # of a block, in bytes
    alignment: int


_FORMATS = {"Q8_0": _Format(32, 34, 2), "Q4_K": _Format(256, 144, 16)}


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
    kernel, device = _wheel.cache().kernel(_NAME), x.device
    bias_step = 0 if bias is None else bias.stride(0)
    bias = _wheel.null(x.dtype, device) if bias is None else bias
    for rows, result in matrix_pairs(x, out):
        strides = (*rows.stride(), weight.stride(0), span(weight), bias_step, result.stride(0))
        values = (rows, weight, bias, result, *strides, weight.shape[0], rows.shape[1], x.dtype == torch.bfloat16)
        columns, options, wave = _window(device, x.dtype, quant_type, *rows.shape)
        # Each block stages the whole window, so there are as few as fill the GPU, in whole waves.
        blocks = -(-weight.shape[0] // (wave * _MAX_ROWS_PER_BLOCK)) * wave
        rows_per_block = -(-weight.shape[0] // (blocks * _ROWS_PER_WARP)) * _ROWS_PER_WARP
        kernel[(-(-weight.shape[0] // rows_per_block),)](*values, columns, rows_per_block, **options)


def window_size(tokens: int, columns: int, limit: int) -> tuple[int, int]:
    """The columns that a block stages at once within `limit` bytes of shared memory, and the bytes that they take."""
    for_sums = _MAX_ROWS_PER_BLOCK * 4
    fitting = (limit // tokens - for_sums) // (_SLICE_MULTIPLE + _SLICE_MULTIPLE // 4) * _SLICE_MULTIPLE
    staged = min(columns, fitting)
    return staged, tokens * (staged + staged // 4 + for_sums)


@functools.lru_cache(maxsize=1024)
def _window(
    device: torch.device, dtype: torch.dtype, quant_type: str, tokens: int, columns: int
) -> tuple[int, dict[str, Any], int]:
    """The columns of a slice, the launch's options, and how many blocks the GPU holds at once."""
    constants = {"Q4_K": quant_type == "Q4_K", "TOKENS": tokens}
    variant, *_ = _wheel.variants(_NAME, dtype, device, **constants)
    gpu = _wheel.cache().selection(device).device
    staged, shared = window_size(tokens, columns, min(variant.shared, gpu.shared_limit))
    resident = _wheel.cache().kernel(_NAME).occupancy(variant, device=device, shared=shared)
    return staged, constants | {"shared": shared}, max(resident, 1) * gpu.sm_count


_OP = TorchOp(_NAME, "Tensor x, Tensor weight, str quant_type, Tensor? bias, Tensor(a!) out", _launch)
