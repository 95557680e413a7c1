"""Which kernel serves an attention problem, and how its work is divided. A model's layers share one plan."""

import functools
from typing import Any, NamedTuple

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.ops import _wheel
from strata_kernels.ops._rows import divide_up
from strata_kernels.ops._wheel import Config

ALIGNMENT = 16
MAX_DECODE_QUERIES = 16

_MAX_LENGTH = 2**30  # sums of two positions are int32
_MIN_SPLIT = 128
# Encoding descriptors takes the host tens of microseconds, so they serve only work that takes the GPU longer.
_TMA_MIN_PRODUCTS = 2**35


class Schedule(NamedTuple):
    kernel: str
    settings: dict[str, Any]
    programs: int = 0
    sizes: tuple[int, ...] = ()  # the kernel's arguments from batch_heads to section
    splits: int = 1
    split_size: int = 0
    merge_slices: int = 0


@functools.lru_cache(maxsize=256)
def plan_for(
    q_shape: torch.Size,
    k_shape: torch.Size,
    causal: bool,
    dtype: torch.dtype,
    device: torch.device,
    forced: tuple[tuple[str, Any], ...],
    *,
    allow_tma: bool,
) -> Schedule:
    batch, heads, queries, dim = q_shape
    _, kv_heads, keys, _ = k_shape
    candidates = _candidates(q_shape, keys, dtype, device, allow_tma)
    variant = _wheel.with_config(candidates, dict(forced), device) if forced else candidates[0]
    settings = variant.constants | ({"config": dict(forced)} if forced else {})
    if not q_shape.numel():
        return Schedule(variant.kernel, settings)
    group, batch_heads, sm_count = heads // kv_heads, batch * kv_heads, _wheel.sm_count(device)
    if max(queries * group, keys) >= _MAX_LENGTH:
        raise LaunchError(f"attention: keys, and queries times the heads of a group, must number below {_MAX_LENGTH}.")

    tiles, merge = divide_up(queries * group, variant.config["BM"]), _merge_config(dtype, device)
    wanted = 1
    if variant.constants.get("DECODE"):
        # Two programs keep an SM's loads in flight; four, if they have one row each.
        to_fill = (4 if variant.config["BM"] == 1 else 2) * sm_count // (batch_heads * tiles)
        wanted = max(1, min(to_fill, keys // _MIN_SPLIT, merge["MAX_SPLITS"]))
    tile = max(variant.config["BN"], ALIGNMENT)
    split_size = max(1, divide_up(keys, wanted * tile)) * tile
    splits = max(1, divide_up(keys, split_size))

    # A section has work for a few waves, so its short tiles fill the gaps that its long ones leave.
    sections = divide_up(batch_heads, divide_up(4 * sm_count, tiles) if causal and splits == 1 else 1)
    diagonal = keys - queries if causal else keys
    sizes = batch_heads, kv_heads, group, queries, keys, diagonal, divide_up(batch_heads, sections)
    return Schedule(
        variant.kernel, settings, batch_heads * tiles * splits, sizes, splits, split_size, dim // merge["BD"]
    )


def _candidates(
    q_shape: torch.Size, keys: int, dtype: torch.dtype, device: torch.device, allow_tma: bool
) -> tuple[Variant, ...]:
    """The variants that can serve, the best first."""
    queries, dim = q_shape[2:]
    decode = _wheel.variants("attention", dtype, device, HEAD_DIM=dim, DECODE=True)
    find = _wheel.built if queries <= MAX_DECODE_QUERIES else _wheel.variants
    prefill = find("attention", dtype, device, HEAD_DIM=dim, DECODE=False)
    with_tma = _wheel.built("attention_tma", dtype, device, HEAD_DIM=dim) if allow_tma else ()
    # Decode has short tiles and splits the keys, so it also serves a chunk too small to fill the GPU with long ones.
    if queries <= MAX_DECODE_QUERIES or q_shape[:3].numel() <= decode[0].config["BM"] * _wheel.sm_count(device):
        return decode + prefill + with_tma
    return with_tma + prefill + decode if q_shape.numel() * keys >= _TMA_MIN_PRODUCTS else prefill + with_tma + decode


def _merge_config(dtype: torch.dtype, device: torch.device) -> Config:
    return _wheel.variants("attention_merge", dtype, device)[0].config
