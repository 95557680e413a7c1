"""The gradients of `rms_norm`, in torch's own ops and in fp32."""

import torch


def gradients_of(
    x: torch.Tensor, weight: torch.Tensor | None, gradient: torch.Tensor, dims: int, eps: float, *, for_weight: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    axes = tuple(range(-dims, 0))
    wide = x.float()
    factors = torch.rsqrt(wide.square().mean(axes, keepdim=True) + eps)
    normalized = wide * factors
    weighted = gradient.float() if weight is None else gradient.float() * weight
    x_grad = (weighted - normalized * (weighted * normalized).mean(axes, keepdim=True)) * factors
    weight_grad = (gradient * normalized).sum_to_size(x.shape[-dims:]).to(x.dtype) if for_weight else None
    return x_grad.to(x.dtype), weight_grad
