"""GGUF weights and their products in float64, without any rounding of x, and random weights."""

import re
from collections.abc import Callable
from pathlib import Path

import torch

from strata_kernels.ops._dequantize.formats import FORMATS
from strata_kernels.ops._linear.reference import linear

# Where a block's fp16 factors are, and sizes for them that give weights of about 0.1.
_FACTORS = {
    "Q8_0": (0, [1e-3]),
    "Q4_K": (0, [4e-4, 3e-3]),
    "Q4_0": (0, [2e-2]),
    "Q5_K": (0, [2e-4, 3e-3]),
    "Q6_K": (208, [8e-5]),
    "IQ3_S": (0, [7e-4]),
    "IQ3_XXS": (0, [7e-4]),
}


def dequantize(weight: torch.Tensor, quant_type: str) -> torch.Tensor:
    blocks = weight.reshape(-1, FORMATS[quant_type].size)
    place, sizes = _FACTORS[quant_type]
    halves = blocks[:, place : place + 2 * len(sizes)].clone(memory_format=torch.contiguous_format)
    values = _DECODERS[quant_type](blocks.long(), *halves.view(torch.float16).double().split(1, 1))
    return values.reshape(*weight.shape[:-1], -1)


def quant_matvec(
    x: torch.Tensor, weight: torch.Tensor, quant_type: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return linear(x, dequantize(weight, quant_type), bias)


def random_weight(rows: int, columns: int, quant_type: str) -> torch.Tensor:
    """Blocks on the CPU, random in every field."""
    block = FORMATS[quant_type]
    place, sizes = _FACTORS[quant_type]
    blocks = torch.randint(256, (rows, columns // block.weights, block.size), dtype=torch.uint8)
    halves = (torch.rand(*blocks.shape[:2], len(sizes)) + 0.5) * torch.tensor(sizes)
    blocks[..., place : place + 2 * len(sizes)] = halves.half().view(torch.uint8)
    return blocks.flatten(1)


def _fields(values: torch.Tensor, bits: int, run: int = 1, count: int = 0) -> torch.Tensor:
    """For each run of values, their lowest fields of this many bits, then their next ones, and so on."""
    runs = values.unflatten(1, (-1, run))
    return torch.stack([runs >> bits * index & 2**bits - 1 for index in range(count or 8 // bits)], 2).flatten(1)


def _signed(values: torch.Tensor) -> torch.Tensor:
    return (values ^ 128) - 128


def _with_offsets(blocks: torch.Tensor, factor: torch.Tensor, offset_factor: torch.Tensor) -> torch.Tensor:
    first, second, last = blocks[:, 4:16].split(4, 1)
    scales = factor * torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
    offsets = offset_factor * torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
    codes = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] == FORMATS["Q5_K"].size:
        codes += 16 * _fields(blocks[:, 16:48], 1, 32)
    return scales.repeat_interleave(32, 1) * codes - offsets.repeat_interleave(32, 1)


def _q6_k(blocks: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    codes = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32)
    return factor * _signed(blocks[:, 192:208]).repeat_interleave(16, 1) * (codes - 32)


def _digits(name: str, indices: torch.Tensor) -> torch.Tensor:
    header = Path(__file__).with_name("grids.cuh").read_text(encoding="utf-8")
    table = header.partition(f"k{name}[")[2].partition("}")[0]
    entries = torch.tensor([int(entry, 8) for entry in re.findall(r"\b0\d{4}\b", table)], device=indices.device)
    return _fields(entries[indices], 3, count=4)


def _iq3_s(blocks: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    magnitudes = 1 + 2 * _digits("IQ3_S", blocks[:, 2:66] + 256 * _fields(blocks[:, 66:74], 1))
    scales = (1 + 2 * _fields(blocks[:, 106:], 4)).repeat_interleave(32, 1)
    return factor * scales * magnitudes * (1 - 2 * _fields(blocks[:, 74:106], 1))


def _iq3_xxs(blocks: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    digits = _digits("IQ3_XXS", blocks[:, 2:66])
    words = _fields(blocks[:, 66:], 1).view(-1, 8, 32)
    sevens = words[..., :28].reshape(-1, 32, 7)
    signs = torch.cat([sevens, sevens.sum(2, keepdim=True) % 2], 2).flatten(1)
    scales = (0.25 + (blocks[:, 69::4] >> 4) / 2).repeat_interleave(32, 1)
    return factor * scales * torch.where(digits == 7, 62, 4 + 8 * digits) * (1 - 2 * signs)


_DECODERS: dict[str, Callable[..., torch.Tensor]] = {
    "Q8_0": lambda blocks, factor: factor * _signed(blocks[:, 2:]),
    "Q4_K": _with_offsets,
    "Q4_0": lambda blocks, factor: factor * (_fields(blocks[:, 2:], 4, 16) - 8),
    "Q5_K": _with_offsets,
    "Q6_K": _q6_k,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
}
