"""The rotary embedding of `flash_attn.layers.rotary`, in torch's own ops."""

import torch

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_interleaved: bool) -> torch.Tensor:
    """x is (..., heads, dim), and cos and sin are (..., pairs). Columns beyond those pairs stay as they are."""
    pairs = cos.shape[-1]
    cos = cos.float().unsqueeze(-2)
    sin = sin.float().unsqueeze(-2)
    axis = -1 if is_interleaved else -2
    first, second = x[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if is_interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)


def apply_rotary_emb(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | torch.Tensor = 0,
    cu_seqlens: torch.Tensor | None = None,
    max_seqlen: int | None = None,
) -> torch.Tensor:
    """x is (batch, length, heads, dim), or (tokens, heads, dim) with `cu_seqlens`. `max_seqlen` is not needed."""
    offsets = torch.as_tensor(seqlen_offsets, device=x.device)
    if cu_seqlens is None:
        places = offsets.reshape(-1, 1) + torch.arange(x.shape[1], device=x.device)
    else:
        tokens = torch.arange(len(x), device=x.device)
        sequences = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
        places = tokens + (offsets - cu_seqlens[:-1])[sequences]
    result = rotated(x, cos[places], sin[places], interleaved)
    return x.copy_(result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb
