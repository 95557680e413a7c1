"""`rms_norm` in float64."""

from collections.abc import Sequence

import torch


def rms_norm(
    x: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    wide = x.double()
    mean_square = wide.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normalized = wide / (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).sqrt()
    return normalized if weight is None else normalized * weight.double()
