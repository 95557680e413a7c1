"""`conv2d` in float64."""

from typing import Any

import torch


def conv2d(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, stride: Any = 1, padding: Any = 0
) -> torch.Tensor:
    biases = None if bias is None else bias.double()
    return torch.nn.functional.conv2d(x.double(), weight.double(), biases, stride, padding)
