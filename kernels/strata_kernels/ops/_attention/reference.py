"""`attention` in float64."""

import math

import torch


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, causal: bool = False, scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and each row's log-sum-exp."""
    queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    k, v = (tensor.double().repeat_interleave(group, 1) for tensor in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    if causal:
        visible = visible.tril(keys - queries)
    scores = scores.masked_fill(~visible, -math.inf)
    blind = ~visible.any(1)
    weights = scores.softmax(-1).masked_fill(blind[:, None], 0)
    return weights @ v, scores.logsumexp(-1).masked_fill(blind, math.inf)
