"""`quant_matvec` in float64, without its rounding of x, and random weights for it."""

import torch

from strata_kernels.ops._linear.reference import linear


def dequantize(weight: torch.Tensor, quant_type: str) -> torch.Tensor:
    if quant_type == "Q8_0":
        blocks = weight.reshape(-1, 34)
        values = _halves(blocks[:, :2]) * blocks[:, 2:].view(torch.int8)
    else:
        blocks = weight.reshape(-1, 144)
        scale_factor, offset_factor = _halves(blocks[:, :4]).split(1, 1)
        first, second, last = blocks[:, 4:16].split(4, 1)
        scales = scale_factor * torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
        offsets = offset_factor * torch.cat([second & 63, last >> 4 | second >> 6 << 4], 1)
        runs = blocks[:, 16:].reshape(-1, 4, 32)
        codes = torch.stack([runs & 15, runs >> 4], 2).flatten(1, 2)
        values = scales[..., None] * codes - offsets[..., None]
    return values.reshape(len(weight), -1)


def quant_matvec(
    x: torch.Tensor, weight: torch.Tensor, quant_type: str, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return linear(x, dequantize(weight, quant_type), bias)


def random_weight(rows: int, columns: int, quant_type: str) -> torch.Tensor:
    """Blocks on the CPU, random in every field, whose weights have a magnitude of about 0.1."""
    weights, size, factors = (32, 34, [1e-3]) if quant_type == "Q8_0" else (256, 144, [4e-4, 3e-3])
    blocks = torch.randint(256, (rows, columns // weights, size), dtype=torch.uint8)
    halves = (torch.rand(rows, columns // weights, len(factors)) + 0.5) * torch.tensor(factors)
    blocks[..., : 2 * len(factors)] = halves.half().view(torch.uint8)
    return blocks.flatten(1)


def _halves(pairs: torch.Tensor) -> torch.Tensor:
    return pairs.clone(memory_format=torch.contiguous_format).view(torch.float16).double()
