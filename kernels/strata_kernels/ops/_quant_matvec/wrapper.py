"""Checks and launches `quant_matvec`."""

import enum
import functools
from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_apart, check_tensors
from strata_kernels.ops._dequantize.formats import FORMATS, check_rows, check_weight, format_name
from strata_kernels.ops._dequantize.wrapper import decoded_columns
from strata_kernels.ops._linear import gradients
from strata_kernels.ops._repeating import launch, repeated
from strata_kernels.ops._rows import divide_up, matrix_pairs, span
from strata_kernels.ops._torch_op import TorchOp, with_autocast

_NAME = "quant_matvec"
MAX_TOKENS = 8
_ROWS_PER_WARP = 2
_MAX_ROWS_PER_BLOCK = 128  # the most that kernel.cu takes
_SLICE_MULTIPLE = 2048  # one step of a warp through Q4_K, so that no lane idles in a whole slice


@repeated
def quant_matvec(
    x: torch.Tensor,
    weight: torch.Tensor,
    quant_type: str | enum.Enum,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ dequantize(weight).T + bias, for up to 8 tokens. x is rounded to 8 bits, with a scale for each 32 columns.

    x is (..., K). weight is (N, bytes of a row) in uint8, as a GGUF file holds it. quant_type is a name such as "Q4_K",
    or that member of `gguf.GGMLQuantizationType`.
    """
    x, bias = with_autocast(x, bias)
    check_tensors(_NAME, x=x, weight=weight, bias=bias, out=out)
    name = format_name(_NAME, quant_type)
    check_weight(_NAME, x, weight, name)
    return gradients.multiply(_FORMAT, x, (weight, name), bias, out)


def _launch(
    x: torch.Tensor, weight: torch.Tensor, quant_type: str, bias: torch.Tensor | None, out: torch.Tensor, _: None
) -> None:
    if (tokens := x.shape[:-1].numel()) > MAX_TOKENS:
        raise LaunchError(f"{_NAME}: x holds {tokens} tokens, and the most is {MAX_TOKENS}. Call ops.quant_linear.")
    check_apart(_NAME, "out", out, x=x, weight=weight, bias=bias)
    if out.numel():
        check_rows(_NAME, weight, quant_type)
        multiply(x, weight, quant_type, bias, out)


def multiply(x: torch.Tensor, weight: torch.Tensor, name: str, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    """One launch for each MAX_TOKENS tokens."""
    biases, bias_step = _wheel.optional(bias, x.dtype, x.device)
    for all_rows, results in matrix_pairs(x, out):
        for rows, result in zip(all_rows.split(MAX_TOKENS), results.split(MAX_TOKENS), strict=True):
            strides = *rows.stride(), weight.stride(0), span(weight), bias_step, result.stride(0)
            values = rows, weight, biases, result, *strides, len(weight), *rows.shape, x.dtype == torch.bfloat16
            columns, options, wave = _window(x.device, x.dtype, name, *rows.shape)
            # Each block stages the whole window, so there are as few as fill the GPU, in whole waves.
            blocks = divide_up(len(weight), wave * _MAX_ROWS_PER_BLOCK) * wave
            rows_per_block = divide_up(len(weight), blocks * _ROWS_PER_WARP) * _ROWS_PER_WARP
            launch(_NAME, (divide_up(len(weight), rows_per_block),), *values, columns, rows_per_block, **options)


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
    tokens = 1 << (tokens - 1).bit_length()
    constants = {"FORMAT": FORMATS[quant_type].number, "TOKENS": tokens}
    variant, *_ = _wheel.variants(_NAME, dtype, device, **constants)
    gpu = _wheel.cache().selection(device).device
    staged, shared = window_size(tokens, columns, min(variant.shared, gpu.shared_limit - variant.static_shared))
    resident = _wheel.cache().kernel(_NAME).occupancy(variant, device=device, shared=shared)
    return staged, constants | {"shared": shared}, max(resident, 1) * gpu.sm_count


_FORMAT = gradients.WeightFormat(TorchOp(_NAME, _launch), decoded_columns)
