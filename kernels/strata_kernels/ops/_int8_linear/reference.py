"""`int8_linear` with its own rounding of x, and float64 after that; and random weights for it."""

import torch

from strata_kernels.ops._linear.reference import linear


def int8_linear(
    x: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    peak = torch.nn.functional.pad(x.float().abs(), (0, 1)).amax(-1, keepdim=True)
    top = torch.full_like(peak, 127)  # a tensor, because torch divides by a number through its reciprocal
    rounded = (x.float() * torch.where(peak > 1e-36, top / peak, 0)).round()
    return linear(rounded.double() * (peak / top), weight.double() * scales[:, None], bias)


def random_weight(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes of every value and their rows' scales, on the CPU."""
    return torch.randint(-128, 128, (rows, columns), dtype=torch.int8), (torch.rand(rows) + 0.5) / 1000
