"""Checks `attention`, chooses between prefill and decode, and splits the keys."""

import math
from typing import Any, Literal, overload

import torch

from strata_kernels.descriptors import Descriptor
from strata_kernels.entries import Variant
from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_form, check_tensors
from strata_kernels.ops._rows import divide_up, is_describable
from strata_kernels.ops._torch_op import TorchOp, wants_gradient, without_gradient
from strata_kernels.ops._wheel import Config

HEAD_DIMS = (64, 128, 256, 512)
MAX_DECODE_QUERIES = 16

# Positions, and offsets within a tile of keys, are int32 in the kernel.
_MAX_LENGTH = 2**30
_MAX_KEY_STRIDE = 2**22
_ALIGNMENT = 16
_MIN_SPLIT = 128
# Encoding descriptors takes the host tens of microseconds, so they serve only work that takes the GPU longer.
_TMA_MIN_PRODUCTS = 2**33


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    config: Config | None = ...,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    config: Config | None = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """softmax(q @ k.T * scale) @ v. q is (batch, heads, queries, dim); k and v are (batch, kv_heads, keys, dim).

    The causal mask is aligned bottom-right: the last query sees every key. `return_lse` adds each row's log-sum-exp,
    in float32. A row that sees no key gives zeros and +inf.
    """
    check_tensors("attention", q=q, k=k, v=v)
    _check_shapes(q, k, v)
    tracked = wants_gradient("attention", None, q, k, v)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    _OP(q, k, v, out, lse, bool(causal), q.shape[3] ** -0.5 if scale is None else float(scale), config=config)
    if tracked:
        out, lse = without_gradient("attention", out, q, k, v), without_gradient("attention", lse, q, k, v)
    return (out, lse) if return_lse else out


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if q.dim() != 4 or k.dim() != 4:
        raise LaunchError(
            f"attention: q has shape {tuple(q.shape)} and k {tuple(k.shape)}. "
            "Both must be (batch, heads, length, head dim)."
        )
    batch, heads, _, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    check_form("attention", "k", k, q.dtype, (batch, kv_heads, keys, dim))
    check_form("attention", "v", v, q.dtype, k.shape)
    if heads and (not kv_heads or heads % kv_heads):
        raise LaunchError(f"attention: q has {heads} heads, which must be a multiple of the {kv_heads} of k and v.")
    if dim not in HEAD_DIMS:
        raise UnsupportedError(
            f"attention: the head dim is {dim}, and those built are {HEAD_DIMS}. "
            "Pad q, k and v with zeros to one of them, and pass the scale of the true size."
        )


def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    causal: bool,
    scale: float,
    config: Config | None,
) -> None:
    variant = _choose_variant(q, k, v, config)
    if not out.numel():
        return
    batch, heads, queries, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    group, batch_heads, sm_count = heads // kv_heads, batch * kv_heads, _wheel.sm_count(q.device)
    if max(queries * group, keys) >= _MAX_LENGTH:
        raise LaunchError(f"attention: keys, and queries times the heads of a group, must number below {_MAX_LENGTH}.")
    if scale < 0:
        q, scale = -q, -scale
    prepare = _described if variant.kernel == "attention_tma" else _aligned
    (q, q_strides), (k, k_strides), (v, v_strides) = _aligned(q), prepare(k), prepare(v)

    tiles = divide_up(queries * group, variant.config["BM"])
    splits, split_size = _split_keys(variant, q, keys, batch_heads * tiles)
    partial, partial_lse = _wheel.null(torch.float32, q.device), lse
    if splits > 1:
        partial, partial_lse = lse.new_empty((lse.numel(), splits, dim)), lse.new_empty((lse.numel(), splits))
    # A section has work for a few waves, so its short tiles fill the gaps that its long ones leave.
    sections = divide_up(batch_heads, divide_up(4 * sm_count, tiles) if causal and splits == 1 else 1)

    cache = _wheel.cache()
    cache.kernel(variant.kernel)[(batch_heads * tiles * splits,)](
        *(q, k, v, out, partial_lse, partial, *q_strides, *k_strides, *v_strides),
        *(batch_heads, kv_heads, group, queries, keys, keys - queries if causal else keys),
        *(splits, split_size, divide_up(batch_heads, sections), scale * math.log2(math.e)),
        HEAD_DIM=dim,
        DECODE=variant.constants["DECODE"],
        **({"config": dict(config)} if config else {}),
    )
    if splits > 1:
        grid = lse.numel(), dim // _merge_config(q)["BD"]
        cache.kernel("attention_merge")[grid](partial, partial_lse, out, lse, splits, dim)


def _choose_variant(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, config: Config | None) -> Variant:
    """Decode has short tiles and splits the keys. It also serves a chunk too small to fill the GPU with long ones."""
    queries, dim = q.shape[2:]
    decode = _wheel.variants("attention", q.dtype, q.device, HEAD_DIM=dim, DECODE=True)
    if queries <= MAX_DECODE_QUERIES and not config:
        return decode[0]
    if queries <= MAX_DECODE_QUERIES:
        built = _wheel.variants("attention", q.dtype, q.device, HEAD_DIM=dim)
        return _wheel.with_config(decode + built, config or {}, q.device)
    prefill = _wheel.variants("attention", q.dtype, q.device, HEAD_DIM=dim, DECODE=False)
    with_tma = _wheel.built("attention_tma", q.dtype, q.device, HEAD_DIM=dim)
    if with_tma and is_describable(k) and is_describable(v):
        prefill = with_tma + prefill if q.numel() * k.shape[2] >= _TMA_MIN_PRODUCTS else prefill + with_tma
    is_short = q.shape[:3].numel() <= decode[0].config["BM"] * _wheel.sm_count(q.device)
    candidates = decode + prefill if is_short else prefill + decode
    return _wheel.with_config(candidates, config, q.device) if config else candidates[0]


def _split_keys(variant: Variant, q: torch.Tensor, keys: int, programs: int) -> tuple[int, int]:
    """How many splits, and the keys in each."""
    wanted = 1
    if variant.constants["DECODE"]:
        # Two programs keep an SM's loads in flight; four, if they have one row each.
        to_fill = (4 if variant.config["BM"] == 1 else 2) * _wheel.sm_count(q.device) // programs
        wanted = max(1, min(to_fill, keys // _MIN_SPLIT, _merge_config(q)["MAX_SPLITS"]))
    tile = max(variant.config["BN"], _ALIGNMENT)
    size = max(1, divide_up(keys, wanted * tile)) * tile
    return max(1, divide_up(keys, size)), size


def _merge_config(q: torch.Tensor) -> Config:
    return _wheel.variants("attention_merge", q.dtype, q.device)[0].config


def _described(tensor: torch.Tensor) -> tuple[Descriptor, list[int]]:
    return Descriptor(tensor), [0, 0, 0]


def _aligned(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The tensor and its first three strides; or a copy, if its rows are not dense and aligned."""
    *strides, step = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offsets = tensor.data_ptr() | strides[0] | strides[1] | strides[2]
    if step == 1 and offsets % _ALIGNMENT == 0 and strides[2] < _MAX_KEY_STRIDE:
        return tensor, strides
    copy = tensor.new_empty(tensor.shape).copy_(tensor)
    return copy, list(copy.stride()[:3])


_OP = TorchOp(
    "attention", "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!) lse, bool causal, float scale", _launch
)
