"""Attention with an online softmax, for prefill and for split-KV decode.

The rows of a tile are (query position, head) pairs of one KV head, position first. So the query heads of a group share
each load of K and V, and one decoded token still fills several rows.

`scale` is not negative and includes log2(e), so a key's weight is 2**((score - top) * scale). For each row the loop
carries `top`, the largest score so far, `mass`, the sum of the weights, and `total`, the sum of weight * value.

Where bf16 meets fp16 tensor cores, each row of Q, K and V is scaled to the top of fp16's range by a power of two. The
factors of Q and K are applied to the fp32 scores. Those of V go into the probabilities, which are then divided by their
running maximum, `unit`, to fit fp16 too; `total` counts in that unit.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import (
    as_stored,
    dot,
    dot_rows,
    power_of_two,
    shift_to_fp16_top,
    store_rounded,
    widen,
)

LN_2 = tl.constexpr(0.6931471805599453)
FP32_MIN_NORMAL = tl.constexpr(2.0**-126)
HUGE_SCORE = tl.constexpr(2.0**24)
# Moved from K's factors to Q's, so that a score stays finite in spite of Q's scaling.
HEADROOM = tl.constexpr(2.0**16)


@triton.jit
def _to_fp16(bits):
    """bf16 rows as fp16, and the factor that restores each."""
    values = widen(bits)
    shift = shift_to_fp16_top(tl.max(tl.abs(values), 1))
    return (values * power_of_two(-shift)[:, None]).to(tl.float16), power_of_two(shift)


@triton.jit
def _locate(index, batch_heads, section, group, q_len, BM: tl.constexpr):
    """A program's batch and KV head, as one number, and its first row.

    Causal tiles differ in cost, so the longest start first, within sections of heads whose K and V share the cache.
    """
    tiles = tl.cdiv(q_len * group, BM)
    section_start = index // (section * tiles) * section
    section_size = tl.minimum(section, batch_heads - section_start)
    within = index - section_start * tiles
    return section_start + within % section_size, (tiles - 1 - within // section_size) * BM


@triton.jit
def _hide(scores, start, last_visible):
    return tl.where(tl.arange(0, scores.shape[1])[None, :] <= (last_visible - start)[:, None], scores, -float("inf"))


@triton.jit
def _softmax_step(scores, scale, top, mass):
    """The tile's weights, the factor by which all earlier ones shrink, and the new top and mass."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(new_top == -float("inf"), 0.0, new_top)
    # One fused multiply-add a score leaves the rounding error of base * scale in the exponent, which for huge scores
    # would overflow. There only the largest score counts, and a power of two scales it with no error.
    rounded_scale = (scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    step = tl.where(tl.abs(base * scale) < HUGE_SCORE, scale, rounded_scale)
    weights = tl.exp2(scores * step[:, None] - (base * step)[:, None])
    decay = tl.exp2((top - base) * scale)
    return weights, decay, new_top, mass * decay + tl.sum(weights, 1)


@triton.jit
def _store_result(out, lse, slots, live, total, unit, top, mass, scale, IS_PARTIAL: tl.constexpr):
    """A partial result's LSE stays in base 2, and is -inf for a row that saw no key."""
    blind = mass == 0
    mass = tl.where(blind, 1.0, mass)
    log_mass = top * scale + tl.log2(mass)
    tl.store(lse + slots, log_mass if IS_PARTIAL else tl.where(blind, float("inf"), log_mass * LN_2), mask=live)
    pointers = out + slots[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    store_rounded(pointers, total * (unit / mass)[:, None], live[:, None])


@triton.jit
def _load(head, stride, start, stop, BN: tl.constexpr, BD: tl.constexpr, MASKED: tl.constexpr):
    rows = tl.arange(0, BN)[:, None]
    pointers = head + tl.cast(start, tl.int64) * stride + (rows * stride + tl.arange(0, BD)[None, :])
    return tl.load(pointers, mask=rows < stop - start, other=0) if MASKED else tl.load(pointers)


@triton.jit
def _attend(
    total,
    top,
    mass,
    unit,
    queries,
    scale,
    k,
    v,
    k_stride,
    v_stride,
    first,
    stop,
    last_visible,
    BN: tl.constexpr,
    BD: tl.constexpr,
    DOT: tl.constexpr,
    PREFETCH: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Fold keys [first, stop) into the running state. `queries` is the Q tile, or pointers to its first BD columns."""
    HEAD_DIM: tl.constexpr = total.shape[1]
    RESCALED: tl.constexpr = DOT == "fp16" and k.dtype.element_ty == tl.int16
    if PREFETCH:
        k_next = _load(k, k_stride, first, stop, BN, BD, True)
        v_next = _load(v, v_stride, first, stop, BN, HEAD_DIM, True)
    for start in range(first, stop, BN):
        scores = tl.zeros((total.shape[0], BN), tl.float32)
        if BD == HEAD_DIM:
            ks = k_next if PREFETCH else _load(k, k_stride, start, stop, BN, BD, MASKED)
            if RESCALED:
                ks, k_factor = _to_fp16(ks)
            scores = dot_rows(queries, ks, scores, DOT)
            if RESCALED:
                scores *= (k_factor * (1.0 / HEADROOM))[None, :]
        else:
            for column in range(0, HEAD_DIM, BD):
                ks = _load(k + column, k_stride, start, stop, BN, BD, MASKED)
                scores = dot_rows(tl.load(queries + column), ks, scores, DOT)
        if PREFETCH:
            k_next = _load(k, k_stride, start + BN, stop, BN, BD, True)

        if MASKED:
            scores = _hide(scores, start, last_visible)
        weights, decay, top, mass = _softmax_step(scores, scale, top, mass)

        vs = v_next if PREFETCH else _load(v, v_stride, start, stop, BN, HEAD_DIM, MASKED)
        if RESCALED:
            vs, v_factor = _to_fp16(vs)
            weights *= v_factor[None, :]
            old_unit = unit * decay
            unit = tl.maximum(tl.maximum(old_unit, tl.max(weights, 1)), FP32_MIN_NORMAL)
            inverse = 1.0 / unit
            weights *= inverse[:, None]
            decay = old_unit * inverse
        if DOT != "fp32":
            weights = weights.to(vs.dtype)
        total = dot(weights, vs, total * decay[:, None], DOT)
        if PREFETCH:
            v_next = _load(v, v_stride, start + BN, stop, BN, HEAD_DIM, True)
    return total, top, mass, unit


@triton.jit
def attention(
    q,
    k,
    v,
    out,
    lse,
    partial,
    q_batch_stride,
    q_head_stride,
    q_stride,
    k_batch_stride,
    k_head_stride,
    k_stride,
    v_batch_stride,
    v_head_stride,
    v_stride,
    batch_heads,
    kv_heads,
    group,
    q_len,
    k_len,
    diagonal,
    section,
    splits,
    split_size,
    scale,
    HEAD_DIM: tl.constexpr,
    DECODE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    DOT: tl.constexpr,
    BD: tl.constexpr = 0,
    PREFETCH: tl.constexpr = False,
):
    """A program folds one split of the keys into BM rows. Position i sees the keys up to i + diagonal.

    With one split it writes `out` and `lse`. DECODE allows more, whose results go to `partial` and `lse`, for `merge`.
    BD, if set, computes the scores in slices of that width, where a whole Q tile would not fit the registers.
    """
    SLICE: tl.constexpr = BD if BD else HEAD_DIM
    split = tl.program_id(0) % splits
    batch_head, first_row = _locate(tl.program_id(0) // splits, batch_heads, section, group, q_len, BM)
    batch, kv_head = batch_head // kv_heads, batch_head % kv_heads
    rows = first_row + tl.arange(0, BM)
    position, member = tl.minimum(rows // group, q_len - 1), rows % group

    q_rows = batch * q_batch_stride + (kv_head * group + member) * q_head_stride + position * q_stride
    queries = as_stored(q, DOT) + q_rows[:, None] + tl.arange(0, SLICE)[None, :]
    row_scale = tl.full((BM,), scale, tl.float32)
    if SLICE == HEAD_DIM:
        queries = tl.load(queries)
        if DOT == "fp16" and queries.dtype == tl.int16:
            queries, q_factor = _to_fp16(queries)
            row_scale *= q_factor * HEADROOM
    # A scale of zero would turn a hidden score into NaN.
    row_scale = tl.maximum(row_scale, FP32_MIN_NORMAL)
    keys = as_stored(k, DOT) + batch * k_batch_stride + kv_head * k_head_stride
    values = as_stored(v, DOT) + batch * v_batch_stride + kv_head * v_head_stride

    first = split * split_size
    end = first + tl.minimum(split_size, k_len - first)
    stop = tl.minimum(end, tl.minimum((first_row + BM - 1) // group, q_len - 1) + diagonal + 1)
    last_visible = tl.minimum(position + diagonal, end - 1)

    total = tl.zeros((BM, HEAD_DIM), tl.float32)
    top = tl.full((BM,), -float("inf"), tl.float32)
    mass = tl.zeros((BM,), tl.float32)
    unit = tl.full((BM,), 1.0, tl.float32)
    if not DECODE and DOT != "fp32":
        # On tensor cores the mask costs about as much as the softmax, so whole tiles that every row sees skip it.
        seen_by_all = tl.minimum(end, first_row // group + diagonal + 1)
        plain_stop = first + tl.maximum(seen_by_all - first, 0) // BN * BN
        total, top, mass, unit = _attend(
            total, top, mass, unit, queries, row_scale, keys, values, k_stride, v_stride,
            first, plain_stop, last_visible, BN, SLICE, DOT, PREFETCH, False,
        )  # fmt: skip
        first = plain_stop
    total, top, mass, unit = _attend(
        total, top, mass, unit, queries, row_scale, keys, values, k_stride, v_stride,
        first, stop, last_visible, BN, SLICE, DOT, PREFETCH, True,
    )  # fmt: skip

    live = rows < q_len * group
    slots = ((batch_head.to(tl.int64) * group + member) * q_len + position) * splits + split
    if not DECODE or splits == 1:
        _store_result(as_stored(out, DOT), lse, slots, live, total, unit, top, mass, row_scale, False)
    else:
        _store_result(partial, lse, slots, live, total, unit, top, mass, row_scale, True)


@triton.jit
def attention_tma(
    q,
    k,
    v,
    out,
    lse,
    q_batch_stride,
    q_head_stride,
    q_stride,
    batch_heads,
    kv_heads,
    group,
    q_len,
    k_len,
    diagonal,
    section,
    scale,
    HEAD_DIM: tl.constexpr,
    TMA: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Prefill for Hopper. k and v are tensor descriptors, which give zeros outside their tensors.

    With OVERLAP the product with V runs one tile late, so that the tensor cores work on it during the next softmax.
    Its weights cross to that iteration in fp32: if they crossed in the form that the tensor cores read, ptxas would
    wait for each instruction.
    """
    batch_head, first_row = _locate(tl.program_id(0), batch_heads, section, group, q_len, BM)
    batch, kv_head = batch_head // kv_heads, batch_head % kv_heads
    rows = first_row + tl.arange(0, BM)
    position, member = tl.minimum(rows // group, q_len - 1), rows % group
    q_rows = batch * q_batch_stride + (kv_head * group + member) * q_head_stride + position * q_stride
    queries = tl.load(q + q_rows[:, None] + tl.arange(0, HEAD_DIM)[None, :])
    scale = tl.maximum(scale, FP32_MIN_NORMAL)

    stop = tl.minimum(k_len, tl.minimum((first_row + BM - 1) // group, q_len - 1) + diagonal + 1)
    seen_by_all = tl.minimum(k_len, first_row // group + diagonal + 1)
    last_visible = tl.minimum(position + diagonal, k_len - 1)

    total = tl.zeros((BM, HEAD_DIM), tl.float32)
    top = tl.full((BM,), -float("inf"), tl.float32)
    mass = tl.zeros((BM,), tl.float32)
    weights = tl.zeros((BM, BN), tl.float32)
    decay = tl.zeros((BM,), tl.float32)
    for start in range(0, stop, BN):
        scores = tl.dot(queries, tl.trans(tl.reshape(k.load([batch, kv_head, start, 0]), (BN, HEAD_DIM))))
        if OVERLAP:
            total = _add_values(total, weights, decay, v.load([batch, kv_head, start - BN, 0]))
        if start + BN > seen_by_all:
            scores = _hide(scores, start, last_visible)
        weights, decay, top, mass = _softmax_step(scores, scale, top, mass)
        if not OVERLAP:
            total = _add_values(total, weights, decay, v.load([batch, kv_head, start, 0]))
    if OVERLAP:
        last = (tl.cdiv(tl.maximum(stop, 0), BN) - 1) * BN
        total = _add_values(total, weights, decay, v.load([batch, kv_head, last, 0]))

    slots = (batch_head.to(tl.int64) * group + member) * q_len + position
    _store_result(out, lse, slots, rows < q_len * group, total, 1.0, top, mass, scale, False)


@triton.jit
def _add_values(total, weights, decay, block):
    values = tl.reshape(block, (weights.shape[1], total.shape[1]))
    return tl.dot(weights.to(values.dtype), values, total * decay[:, None])


@triton.jit
def merge(partial, partial_lse, out, lse, splits, head_dim, MAX_SPLITS: tl.constexpr, BD: tl.constexpr):
    """Average BD columns of one row over its splits, each weighted by its mass. `partial_lse` is in base 2."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BD + tl.arange(0, BD)
    slots = row * splits + tl.arange(0, MAX_SPLITS)
    live = tl.arange(0, MAX_SPLITS) < splits
    logs = tl.load(partial_lse + slots, mask=live, other=-float("inf"))
    results = tl.load(partial + slots[:, None] * head_dim + columns[None, :], mask=live[:, None], other=0.0)

    top = tl.max(logs)
    blind = top == -float("inf")
    weights = tl.exp2(logs - tl.where(blind, 0.0, top))
    mass = tl.where(blind, 1.0, tl.sum(weights))
    result = tl.sum(results * (weights / mass)[:, None], 0)
    tl.store(out + row * head_dim + columns, result.to(out.dtype.element_ty))
    tl.store(lse + row, tl.where(blind, float("inf"), (top + tl.log2(mass)) * LN_2), mask=tl.program_id(1) == 0)
