"""out = x @ weight.T + bias, with fp32 sums and one rounding."""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import (
    add_bias,
    as_stored,
    dot_rows,
    halves,
    power_of_two,
    rows_of,
    shift_into_fp16,
    store_product,
    tile_of,
    unshift,
    widen,
)


@triton.jit
def stage_rows(x, staged, shifts, K, x_stride, x_step, staged_stride, BK: tl.constexpr):
    """Convert one bf16 row to fp16, divided by 2**shift. The shift is 0 for a row that fp16 holds."""
    row = tl.program_id(0).to(tl.int64)
    target = staged.to(tl.pointer_type(tl.float16)) + row * staged_stride
    source = as_stored(x, "fp16") + row * x_stride
    columns = tl.arange(0, BK)
    peak = tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        values = widen(tl.load(source + (start + columns).to(tl.int64) * x_step, mask=start + columns < K, other=0))
        peak = tl.maximum(peak, tl.abs(values))
    shift = shift_into_fp16(tl.max(peak))
    tl.store(shifts + row, shift)
    for start in range(0, K, BK):
        values = widen(tl.load(source + (start + columns).to(tl.int64) * x_step, mask=start + columns < K, other=0))
        scaled = (values * power_of_two(-shift)).to(tl.float16)
        tl.store(target + start + columns, scaled, mask=start + columns < K)


@triton.jit
def _load_slices(x_tile, w_tile, x_live, remaining, BK: tl.constexpr):
    live = tl.arange(0, BK)[None, :] < remaining
    return tl.load(x_tile, mask=x_live[:, None] & live, other=0), tl.load(w_tile, mask=live, other=0)


@triton.jit
def _product(
    x_tile,
    w_tile,
    x_live,
    x_step,
    w_step,
    K,
    w_factor,
    DOT: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """The sum over K, and the largest magnitudes among the weights that had to be converted to fp16."""
    BK: tl.constexpr = x_tile.shape[1]
    total = tl.zeros((x_tile.shape[0], w_tile.shape[0]), tl.float32)
    peak = tl.zeros(w_tile.shape, tl.float32)
    if PREFETCH:
        x_next, w_next = _load_slices(x_tile, w_tile, x_live, K, BK)
    for start in range(0, K, BK):
        if PREFETCH:
            xs, ws = x_next, w_next
        else:
            xs, ws = _load_slices(x_tile, w_tile, x_live, K - start, BK)
        x_tile += BK * x_step
        w_tile += BK * w_step
        if PREFETCH:
            x_next, w_next = _load_slices(x_tile, w_tile, x_live, K - start - BK, BK)
        if DOT == "fp16" and ws.dtype == tl.int16:
            wide = widen(ws)
            peak = tl.maximum(peak, tl.abs(wide))
            total = dot_rows(xs, (wide * w_factor).to(tl.float16), total, DOT)
        else:
            total = dot_rows(xs, ws, total, DOT)
    return total, peak


@triton.jit
def linear(
    x,
    weight,
    bias,
    x_shifts,
    out,
    M,
    N,
    K,
    x_stride,
    x_step,
    w_stride,
    w_step,
    out_stride,
    bias_step,
    BATCH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    DOT: tl.constexpr,
    PREFETCH: tl.constexpr = False,
):
    """A program computes one BM x BN tile. A stride is the distance between rows, a step that between columns.

    BATCH only selects the config. With bf16 and DOT="fp16", `x` and `x_shifts` hold what `stage_rows` wrote.
    """
    STAGED: tl.constexpr = DOT == "fp16" and weight.dtype.element_ty == tl.bfloat16
    tile_m, tile_n = tile_of(tl.program_id(0), M, N, BM, BN)
    rows, x_live = rows_of(tile_m, M, BM)
    depth = tl.arange(0, BK)
    # Rows past the edge repeat the last one, so that the loop needs no mask for them.
    w_rows = tl.minimum(tile_n * BN + tl.arange(0, BN), N - 1).to(tl.int64)
    x_base = x.to(tl.pointer_type(tl.float16)) if STAGED else as_stored(x, DOT)
    x_tile = x_base + rows[:, None] * x_stride + depth[None, :] * x_step
    w_tile = as_stored(weight, DOT) + w_rows[:, None] * w_stride + depth[None, :] * w_step

    total, peak = _product(x_tile, w_tile, x_live, x_step, w_step, K, 1.0, DOT, PREFETCH)
    if STAGED:
        # Weights nearly always fit fp16, so they are converted on trust, and a tile that held others starts again.
        w_shifts = shift_into_fp16(tl.max(peak, 1))
        if tl.max(tl.abs(w_shifts)) != 0:
            total, peak = _product(
                x_tile, w_tile, x_live, x_step, w_step, K, power_of_two(-w_shifts)[:, None], DOT, False
            )
    if STAGED:
        total = unshift(total, tl.load(x_shifts + rows, mask=x_live, other=0), w_shifts)
    store_product(
        as_stored(out, DOT), as_stored(bias, DOT), total, rows, x_live, tile_n * BN, N, out_stride, bias_step, BN
    )


@triton.jit
def linear_tma(
    x,
    weight,
    row_scales,
    column_scales,
    bias,
    out,
    M,
    N,
    K,
    scale_step,
    bias_step,
    fixed_scale,
    BATCH: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    HALF_BN: tl.constexpr,
):
    """The same product from tensor descriptors, whose edges TMA handles. Each program takes several tiles.

    Each column's sum is scaled, by `fixed_scale` if the step is negative. With int8 operands, so is each row's.
    The two loops are flattened into one, so that the next tile's loads overlap this tile's store.
    """
    SUM: tl.constexpr = tl.int32 if x.dtype == tl.int8 else tl.float32
    for index in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        tile_m, tile_n = tile_of(index, M, N, BM, BN)
        sums = tl.zeros((BM, BN), SUM)
        for start in range(0, K, BK):
            xs, ws = x.load([tile_m * BM, start]), weight.load([tile_n * BN, start])
            sums = tl.dot(xs, tl.trans(ws), sums, out_dtype=SUM)
        rows, columns = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
        is_scaled = columns < tl.where(scale_step >= 0, N, 0)
        total = sums.to(tl.float32) * tl.load(column_scales + columns * scale_step, is_scaled, fixed_scale)[None, :]
        if x.dtype == tl.int8:
            total *= tl.load(row_scales + rows, mask=rows < M, other=0)[:, None]
        # In halves, to leave shared memory for one more stage of loads.
        left, right = halves(add_bias(total, bias, columns, N, bias_step).to(out.dtype))
        out.store([tile_m * BM, tile_n * BN], left)
        out.store([tile_m * BM, tile_n * BN + HALF_BN], right)
