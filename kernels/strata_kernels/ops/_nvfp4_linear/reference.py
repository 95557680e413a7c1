"""`nvfp4_linear` in float64, and random weights for it."""

import torch

from strata_kernels.ops._linear.reference import linear

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(weight: torch.Tensor, block_scales: torch.Tensor) -> torch.Tensor:
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float64, device=weight.device)
    packed = weight.view(torch.uint8).long()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    return values[codes] * block_scales.view(torch.float8_e4m3fn).double().repeat_interleave(16, 1)


def nvfp4_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    block_scales: torch.Tensor,
    tensor_scale: torch.Tensor | float = 1.0,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    return linear(x, dequantize(weight, block_scales) * float(tensor_scale), bias)


def random_weight(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and block scales on the CPU. Every code occurs, and scales from 2 to 448."""
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    return codes, torch.randint(0x40, 0x7F, (rows, columns // 16), dtype=torch.uint8).view(torch.float8_e4m3fn)
