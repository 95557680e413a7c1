"""Which kernel serves an attention problem, and how its work is divided. A model's layers share one plan."""

import functools
from typing import Any, NamedTuple

import torch

from strata_kernels.format.entries import Variant
from strata_kernels.ops import _wheel
from strata_kernels.ops._rows import divide_up

HEAD_DIMS = (64, 128, 256, 512)  # those that are built. Another runs as the next of them
MAX_DECODE_QUERIES = 16
MAX_SPLITS = 64  # as `merge` is built

_MIN_SPLIT = 128
# The TMA kernel is slow to start a tile, and has one program on each SM, so it needs many long tiles.
_TMA_MIN_PRODUCTS = 2**33
_TMA_MIN_KEYS = 2048


class AttentionProblem(NamedTuple):
    q_shape: torch.Size  # as if every sequence were the longest, and none were packed
    kv_heads: int
    keys: int  # the most that a sequence can have
    causal: bool
    seen: int  # the most keys that a query sees
    paged: bool
    splits: int  # 0 for as many as fill the GPU
    dtype: torch.dtype
    device: torch.device
    forced: tuple[tuple[str, Any], ...]


class Schedule(NamedTuple):
    kernel: str
    keywords: dict[str, Any]
    programs: int = 0
    section: int = 1
    is_paired: bool = False  # the TMA kernel takes a long tile and a short one together
    splits: int = 1
    merge_slices: int = 0


@functools.lru_cache(maxsize=256)
def plan_for(problem: AttentionProblem, *, allow_tma: bool) -> Schedule:
    batch, heads, queries, dim = problem.q_shape
    device = problem.device
    forced = dict(problem.forced)
    variant = _wheel.with_config(_candidates(problem, allow_tma), forced, device)
    keywords = _wheel.launch_keywords(variant.constants, forced)
    if not problem.q_shape.numel():
        return Schedule(variant.kernel, keywords)
    batch_heads = batch * problem.kv_heads
    sm_count = _wheel.sm_count(device)
    tiles = divide_up(queries * heads // problem.kv_heads, variant.config["BM"])
    merge = _wheel.variants("attention_merge", problem.dtype, device)[0].config
    if variant.kernel == "attention_tma":
        is_paired = problem.causal and problem.keys < 2 * queries and batch_heads * tiles > sm_count and tiles > 1
        return Schedule(variant.kernel, keywords, min(batch_heads * tiles, sm_count), is_paired=is_paired)
    splits = problem.splits or 1
    if variant.constants["DECODE"] and not problem.splits:
        # Two programs keep an SM's loads in flight; four, if they have one row each.
        to_fill = (4 if variant.config["BM"] == 1 else 2) * sm_count // (batch_heads * tiles)
        splits = max(1, min(to_fill, problem.seen // _MIN_SPLIT, MAX_SPLITS))
    section = section_size(batch_heads, tiles, device) if problem.causal and splits == 1 else 1
    programs = batch_heads * tiles * splits
    return Schedule(variant.kernel, keywords, programs, section, False, splits, divide_up(dim, merge["BD"]))


def section_size(heads: int, tiles: int, device: torch.device) -> int:
    """A section has work for a few waves, so its short tiles fill the gaps that its long ones leave."""
    sections = divide_up(heads, divide_up(4 * _wheel.sm_count(device), tiles))
    return divide_up(heads, sections)


def _candidates(problem: AttentionProblem, allow_tma: bool) -> tuple[Variant, ...]:
    """The variants that can serve, the best first."""
    shape = problem.q_shape
    dtype = problem.dtype
    device = problem.device
    built = next(dim for dim in HEAD_DIMS if dim >= shape[3])
    decode = _wheel.variants("attention", dtype, device, HEAD_DIM=built, DECODE=True, PAGED=problem.paged)
    prefill = _wheel.built("attention", dtype, device, HEAD_DIM=built, DECODE=False, PAGED=problem.paged)
    with_tma = _wheel.built("attention_tma", dtype, device, HEAD_DIM=built) if allow_tma else ()
    # Decode has short tiles and splits the keys, so it also serves a chunk too small to fill the GPU with long ones.
    is_small = shape[:3].numel() <= decode[0].config["BM"] * _wheel.sm_count(device)
    if shape[2] <= MAX_DECODE_QUERIES or is_small or problem.splits > 1:
        return decode + prefill + with_tma
    is_huge = shape.numel() * problem.keys >= _TMA_MIN_PRODUCTS and problem.keys >= _TMA_MIN_KEYS
    return with_tma + prefill + decode if is_huge else prefill + with_tma + decode
