"""out = x @ dequantize(weight).T + bias for NVFP4 weights, decoded with integer operations.

Moved into fp16's fields, an E2M1 code gives its value over 2**14 and an E4M3 scale its value over 2**8, subnormals
included. Code times scale has at most 6 significant bits and lies between 2**-10 and 2688, so fp16 and bf16 hold it
exactly, also over 2**7, which saves a multiplication. That factor and the tensor's scale are applied to the fp32 sum.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import (
    as_stored,
    dot_rows,
    power_of_two,
    rows_of,
    store_product,
    tile_of,
)
from strata_kernels.ops._nvfp4_linear.one_row import times_one_row
from strata_kernels.ops._scaling.kernel import (
    GROUP,
    INTERPRETED,
    ONE_LOSS,
    doubtful_rows,
    groups_to_check,
    in_group,
    least_sizes,
    load_facts,
)

DECODED_UNIT = tl.constexpr(2.0**7)
LARGEST_DECODED = tl.constexpr(2688 / 2**7)


@triton.jit
def _decode_scales(scales):
    """Each scale times 2**7. All ones is the format's NaN."""
    byte = scales.to(tl.uint16)
    magnitude = byte & 0x7F
    bits = tl.where(magnitude == 0x7F, 0x7E00, (magnitude << 7) | ((byte & 0x80) << 8)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * 32768.0


@triton.jit
def _decode_pair(words, factors, INDEX: tl.constexpr):
    """Weights INDEX and INDEX + 4 of each word's eight. They lie 16 bits apart, so one operation serves both."""
    at_top = words << (12 - 4 * INDEX)
    both = (at_top & 0x80008000) | ((at_top >> 3) & 0x0E000E00)
    return tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(tl.float16, bitcast=True) * factors


@triton.jit
def _decode(blocks, scales):
    """Weights over DECODED_UNIT, from a matrix of 64-bit blocks of 16 codes and one of their scales.

    Joins keep each block in its thread's registers, where a broadcast or a permutation would go through shared memory.
    """
    words = tl.join(blocks.to(tl.uint32), (blocks >> 32).to(tl.uint32))
    factors = _decode_scales(scales)
    factors = tl.join(factors, factors)
    factors = tl.join(factors, factors)
    evens = tl.join(_decode_pair(words, factors, 0), _decode_pair(words, factors, 2))
    odds = tl.join(_decode_pair(words, factors, 1), _decode_pair(words, factors, 3))
    return tl.reshape(tl.join(evens, odds), (blocks.shape[0], blocks.shape[1] * 16))


@triton.jit
def _load_slices(x_tile, w_tile, scale_tile, x_live, remaining, BK: tl.constexpr):
    count = remaining // 16
    live = tl.arange(0, BK // 16)[None, :] < count
    xs = tl.load(x_tile, mask=x_live[:, None] & (tl.arange(0, BK)[None, :] < count * 16), other=0)
    return xs, tl.load(w_tile, mask=live, other=0), tl.load(scale_tile, mask=live, other=0)


@triton.jit
def _weight_tiles(weight, block_scales, w_rows, K, BK: tl.constexpr):
    block_offsets = w_rows[:, None] * (K // 16) + tl.arange(0, BK // 16)[None, :]
    return weight.to(tl.pointer_type(tl.uint64)) + block_offsets, block_scales + block_offsets


@triton.jit
def _product(x_tile, w_tile, scale_tile, x_live, x_step, K, DOT: tl.constexpr, PREFETCH: tl.constexpr):
    """The sum over K, with weights over DECODED_UNIT."""
    BK: tl.constexpr = x_tile.shape[1]
    total = tl.zeros((x_tile.shape[0], w_tile.shape[0]), tl.float32)
    if PREFETCH:
        x_next, blocks_next, scales_next = _load_slices(x_tile, w_tile, scale_tile, x_live, K, BK)
    for start in range(0, K, BK):
        if PREFETCH:
            xs = x_next
            blocks = blocks_next
            scales = scales_next
        else:
            xs, blocks, scales = _load_slices(x_tile, w_tile, scale_tile, x_live, K - start, BK)
        x_tile += BK * x_step
        w_tile += BK // 16
        scale_tile += BK // 16
        if PREFETCH:
            x_next, blocks_next, scales_next = _load_slices(x_tile, w_tile, scale_tile, x_live, K - start - BK, BK)
        ws = _decode(blocks, scales)
        if DOT == "native":
            ws = ws.to(xs.dtype)
        total = dot_rows(xs, ws, total, DOT)
    return total


@triton.jit
def nvfp4_linear(
    x,
    weight,
    block_scales,
    tensor_scale,
    bias,
    x_facts,
    source,
    out,
    M,
    N,
    K,
    x_stride,
    x_step,
    source_stride,
    source_step,
    out_stride,
    bias_step,
    has_tensor_scale,
    fixed_scale,
    BATCH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DOT: tl.constexpr,
    PREFETCH: tl.constexpr = False,
):
    """A program computes one BM x BN tile. BATCH, `x`, `x_facts` and `source` are as in `linear`.

    DOT may also be "row": fp32 multiply-adds, for aligned tensors and a BM of 1.
    """
    STAGED: tl.constexpr = DOT == "fp16" and x.dtype.element_ty == tl.bfloat16
    tile_m, tile_n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, x_live = rows_of(tile_m, M, BM)
    w_rows = tl.minimum(tile_n * BN + tl.arange(0, BN), N - 1).to(tl.int64)
    x_base = x.to(tl.pointer_type(tl.float16)) if STAGED else as_stored(x, DOT)
    x_tile = x_base + rows[:, None] * x_stride + tl.arange(0, BK)[None, :] * x_step
    w_tile, scale_tile = _weight_tiles(weight, block_scales, w_rows, K, BK)
    out, bias = as_stored(out, DOT), as_stored(bias, DOT)

    if STAGED:
        xs, blocks, scales = _load_slices(x_tile, w_tile, scale_tile, x_live, K, BK)
        floors = least_sizes(xs, _decode(blocks, scales))
    if DOT == "row" and not INTERPRETED:
        total = times_one_row(x_base + tile_m.to(tl.int64) * x_stride, w_tile, scale_tile, K)
    else:
        total = _product(x_tile, w_tile, scale_tile, x_live, x_step, K, "fp32" if DOT == "row" else DOT, PREFETCH)
    scale = tl.load(tensor_scale, mask=has_tensor_scale != 0, other=fixed_scale) * DECODED_UNIT
    if STAGED:
        shifts, losses, sizes = load_facts(x_facts, rows, x_live)
        errors = losses[:, None] * (ONE_LOSS * LARGEST_DECODED)
        doubtful = tl.where(x_live & (sizes == sizes), doubtful_rows(total, errors, floors), 0)
        total = total * power_of_two(shifts)[:, None] * scale
        store_product(out, bias, total, rows, x_live & (doubtful == 0), tile_n * BN, N, out_stride, bias_step, BN)
        for group in range(groups_to_check(doubtful)):
            wanted = in_group(doubtful, group)
            if tl.max(wanted) != 0:
                few = tile_m.to(tl.int64) * BM + group * GROUP + tl.arange(0, GROUP)
                x_thin = as_stored(source, DOT) + few[:, None] * source_stride + tl.arange(0, 16)[None, :] * source_step
                w_thin, scale_thin = _weight_tiles(weight, block_scales, w_rows, K, 16)
                exact = _product(x_thin, w_thin, scale_thin, wanted != 0, source_step, K, "fp32", False) * scale
                store_product(out, bias, exact, few, wanted != 0, tile_n * BN, N, out_stride, bias_step, BN)
    else:
        store_product(out, bias, total * scale, rows, x_live, tile_n * BN, N, out_stride, bias_step, BN)


@triton.jit
def decode(weight, block_scales, out, count, BLOCKS: tl.constexpr):
    """Each code times its block's scale, for `count` blocks."""
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    codes = tl.load(weight.to(tl.pointer_type(tl.uint64)) + blocks, mask=blocks < count)
    values = _decode(codes, tl.load(block_scales + blocks, mask=blocks < count)) * DECODED_UNIT
    tl.store(out + blocks * 16 + tl.arange(0, 16)[None, :], values.to(out.dtype.element_ty), mask=blocks < count)
