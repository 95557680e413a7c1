"""`group_norm` in float64."""

import torch


def group_norm(
    x: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    *,
    silu: bool = False,
) -> torch.Tensor:
    affine = (None if vector is None else vector.double() for vector in (weight, bias))
    result = torch.group_norm(x.double().contiguous(), num_groups, *affine, eps)
    return torch.nn.functional.silu(result) if silu else result
