"""out = x @ dequantize(weight).T + bias for NVFP4 weights, decoded with integer operations.

A weight is an E2M1 code times the E4M3 scale of its block of 16. That product has at most 6 significant bits and lies
between 2**-10 and 2688, so fp16 and bf16 hold it exactly. The tensor's own scale is applied to the fp32 sum.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import as_stored, dot_rows, power_of_two, relaid, store_product, tile_of


@triton.jit
def _decode_e2m1(code):
    """The low four bits' value. Moved into fp16's fields they give it over 2**14, subnormals included."""
    bits = ((code & 7) << 9) | ((code & 8) << 12)
    return bits.to(tl.float16, bitcast=True) * 16384.0


@triton.jit
def _decode_e4m3(byte):
    """Likewise: in fp16's fields the byte gives its value over 2**8. All ones is the format's NaN."""
    magnitude = byte & 0x7F
    bits = tl.where(magnitude == 0x7F, 0x7E00, (magnitude << 7) | ((byte & 0x80) << 8)).to(tl.uint16)
    return bits.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _load_slices(x_tile, w_tile, scale_tile, remaining, BK: tl.constexpr):
    blocks = remaining // 16
    xs = tl.load(x_tile, mask=tl.arange(0, BK)[None, :] < blocks * 16, other=0)
    packed = tl.load(w_tile, mask=tl.arange(0, BK // 2)[None, :] < blocks * 8, other=0)
    scales = tl.load(scale_tile, mask=tl.arange(0, BK // 16)[None, :] < blocks, other=0)
    return xs, packed, scales


@triton.jit
def _decode(packed, scales):
    """BN x BK weights, from BN x BK/2 bytes with the even column in the low half, and BN x BK/16 scales."""
    packed = packed.to(tl.uint16)
    codes = tl.join(_decode_e2m1(packed), _decode_e2m1(packed >> 4))
    blocks = tl.reshape(codes, (scales.shape[0], scales.shape[1], 16)) * _decode_e4m3(scales.to(tl.uint16))[:, :, None]
    return tl.reshape(blocks, (scales.shape[0], scales.shape[1] * 16))


@triton.jit
def nvfp4_linear(
    x,
    weight,
    block_scales,
    tensor_scale,
    bias,
    x_shifts,
    out,
    M,
    N,
    K,
    x_stride,
    x_step,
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
    RELAYOUT: tl.constexpr = False,
):
    """A program computes one BM x BN tile. BATCH, `x` and `x_shifts` are as in `linear`."""
    STAGED: tl.constexpr = DOT == "fp16" and x.dtype.element_ty == tl.bfloat16
    tile_m, tile_n = tile_of(M, N, BM, BN)
    rows = tile_m.to(tl.int64) * BM + tl.arange(0, BM)
    x_rows = tl.minimum(rows, M - 1)
    w_rows = tl.minimum(tile_n * BN + tl.arange(0, BN), N - 1).to(tl.int64)[:, None]
    x_base = x.to(tl.pointer_type(tl.float16)) if STAGED else as_stored(x, DOT)
    x_tile = x_base + x_rows[:, None] * x_stride + tl.arange(0, BK)[None, :] * x_step
    w_tile = weight + w_rows * (K // 16 * 8) + tl.arange(0, BK // 2)[None, :]
    scale_tile = block_scales + w_rows * (K // 16) + tl.arange(0, BK // 16)[None, :]

    total = tl.zeros((BM, BN), tl.float32)
    if PREFETCH:
        x_next, packed_next, scales_next = _load_slices(x_tile, w_tile, scale_tile, K, BK)
    for start in range(0, K, BK):
        if PREFETCH:
            xs, packed, scales = x_next, packed_next, scales_next
        else:
            xs, packed, scales = _load_slices(x_tile, w_tile, scale_tile, K - start, BK)
        x_tile += BK * x_step
        w_tile += BK // 2
        scale_tile += BK // 16
        if PREFETCH:
            x_next, packed_next, scales_next = _load_slices(x_tile, w_tile, scale_tile, K - start - BK, BK)
        ws = _decode(packed, scales)
        if DOT == "native":
            ws = ws.to(xs.dtype)
        total = dot_rows(xs, ws, total, DOT)

    total = relaid(total, RELAYOUT) * tl.load(tensor_scale, mask=has_tensor_scale != 0, other=fixed_scale)
    if STAGED:
        total *= power_of_two(tl.load(x_shifts + x_rows))[:, None]
    store_product(as_stored(out, DOT), as_stored(bias, DOT), total, rows, tile_n * BN, M, N, out_stride, bias_step, BN)
