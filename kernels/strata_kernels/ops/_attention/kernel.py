"""Attention with an online softmax, for prefill and for split-KV decode.

The rows of a tile are (query position, head) pairs of one KV head, position first. So the query heads of a group share
each load of K and V, and one decoded token still fills several rows.

HEAD_DIM is a power of two, and the columns from `dim` on are read as zeros.

`scale` is not negative and includes log2(e), so a key's weight is 2**((score - top) * scale). For each row the loop
carries `top`, the largest score so far, `mass`, the sum of the weights, and `total`, the sum of weight * value.

Where bf16 meets fp16 tensor cores, the loop carries `unit` and `signs` too, which scaling.py explains.
"""

import triton
import triton.language as tl

from strata_kernels.ops._attention.scaling import (
    HEADROOM,
    WEIGHT_TOP,
    doubtful_results,
    no_signs,
    scale_weights,
    to_fp16,
)
from strata_kernels.ops._attention.scores import (
    LN_2,
    after,
    biased,
    capped,
    has_extras,
    head_of,
    hide,
    is_kept,
    locate,
    span_of,
    whole_tiles,
)
from strata_kernels.ops._numerics.kernel import dot, dot_rows, store_rounded
from strata_kernels.ops._scaling.kernel import GROUP, RUN, groups_to_check, in_group

FP32_MIN_NORMAL = tl.constexpr(2.0**-126)
HUGE_SCORE = tl.constexpr(2.0**24)


@triton.jit
def _positions(first_row, group, q_first, q_end, BM: tl.constexpr):
    """Those of a tile's first and last rows."""
    return q_first + first_row // group, tl.minimum(q_first + (first_row + BM - 1) // group, q_end - 1)


@triton.jit
def softmax_step(scores, scale, top, mass):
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
def normalized(top, mass, scale, IS_PARTIAL: tl.constexpr):
    """Each row's factor and LSE. A partial result's LSE stays in base 2, and is -inf for a row that saw no key."""
    blind = mass == 0
    mass = tl.where(blind, 1.0, mass)
    log_mass = top * scale + tl.log2(mass)
    return 1.0 / mass, log_mass if IS_PARTIAL else tl.where(blind, float("inf"), log_mass * LN_2)


@triton.jit
def _store_result(rows, logs_at, has_lse, live, dim, total, unit, top, mass, scale, IS_PARTIAL: tl.constexpr):
    factors, logs = normalized(top, mass, scale, IS_PARTIAL)
    tl.store(logs_at, logs, mask=live & (has_lse != 0))
    columns = tl.arange(0, total.shape[1])[None, :]
    result = total * factors[:, None] * unit[:, None]
    store_rounded(rows[:, None] + columns, result, live[:, None] & (columns < dim))


@triton.jit
def _page_index(key, paging):
    """key // page_size, as a product."""
    return ((key.to(tl.int64) * paging[2]) >> paging[3]).to(tl.int32)


@triton.jit
def _load(source, paging, start, stop, column, dim, SHAPE: tl.constexpr, PAGED: tl.constexpr, MASKED: tl.constexpr):
    head, stride = source[0]
    page_stride = source[1]
    rows = tl.arange(0, SHAPE[0])
    columns = column + tl.arange(0, SHAPE[1])[None, :]
    if PAGED:
        table, page_size, _, _, pages = paging
        index = _page_index(start + rows, paging)
        page = tl.minimum(tl.maximum(tl.load(table + index, mask=rows < stop - start, other=0), 0), pages - 1)
        offsets = page.to(tl.int64) * page_stride + (start + rows - index * page_size).to(tl.int64) * stride
        pointers = head + offsets[:, None] + columns
    else:
        pointers = head + tl.cast(start, tl.int64) * stride + (rows[:, None] * stride + columns)
    live = (columns < dim) & (rows[:, None] < stop - start) if MASKED else columns < dim
    return tl.load(pointers, mask=live, other=0)


@triton.jit
def _has_stray_page(paging, first, stop):
    table, _, _, _, pages = paging
    end = tl.where(stop > first, _page_index(stop - 1, paging) + 1, 0)
    strays = tl.zeros((512,), tl.int32)
    for index in range(_page_index(first, paging), end, 512):
        page = tl.load(table + index + tl.arange(0, 512), mask=tl.arange(0, 512) < end - index, other=0)
        strays |= ((page < 0) | (page >= pages)).to(tl.int32)
    return tl.max(strays) != 0


@triton.jit
def _attend(
    state,
    queries,
    scale,
    k,
    v,
    paging,
    dim,
    first,
    stop,
    gap_at,
    gap,
    visible,
    extras,
    places,
    BN: tl.constexpr,
    BD: tl.constexpr,
    DOT: tl.constexpr,
    PAGED: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Fold keys [first, stop), but for `gap` of them from `gap_at` on, into the running state.

    `queries` is the Q tile, or pointers to its first BD columns. Only the MASKED loop applies `extras`.
    """
    total, top, mass, unit, signs = state
    q_most, k_most, lost_weights, v_least = signs
    HEAD_DIM: tl.constexpr = total.shape[1]
    RESCALED: tl.constexpr = DOT == "fp16" and k[0][0].dtype.element_ty == tl.int16
    sequence, heads_before, heads, positions, shift = places
    step_scale = tl.where(has_extras(extras), 1.0, scale) if MASKED else scale
    for step in range(first, stop - gap, BN):
        start = step + tl.where(step >= gap_at, gap, 0)
        scores = tl.zeros((total.shape[0], BN), tl.float32)
        if BD == HEAD_DIM:
            ks = _load(k, paging, start, stop, 0, dim, (BN, BD), PAGED, MASKED)
            if RESCALED:
                ks, k_factor, _ = to_fp16(ks)
                k_most = tl.maximum(k_most, k_factor)
            scores = dot_rows(queries, ks, scores, DOT)
            if RESCALED:
                scores *= (k_factor * (1.0 / HEADROOM))[None, :]
        else:
            for column in range(0, dim, BD):
                qs = tl.load(queries + column, mask=column + tl.arange(0, BD)[None, :] < dim, other=0)
                ks = _load(k, paging, start, stop, column, dim, (BN, BD), PAGED, MASKED)
                if RESCALED:
                    qs, q_factor, _ = to_fp16(qs)
                    ks, k_factor, _ = to_fp16(ks)
                    q_most, k_most = tl.maximum(q_most, q_factor), tl.maximum(k_most, k_factor)
                    scores += dot_rows(qs, ks, tl.zeros_like(scores), DOT) * (q_factor[:, None] * k_factor[None, :])
                else:
                    scores = dot_rows(qs, ks, scores, DOT)

        products = scores
        if MASKED:
            keys = tl.minimum(start + tl.arange(0, BN), stop - 1)[None, :]
            if has_extras(extras):
                scores = capped(scores * scale[:, None], extras)
                scores = biased(scores, extras, sequence, heads[:, None], positions[:, None], keys, shift)
            scores = hide(scores, start, visible[0], visible[1])
        weights, decay, top, mass = softmax_step(scores, step_scale, top, mass)
        if MASKED and extras[3][1] != 0:
            weights = tl.where(is_kept(extras, heads_before + heads[:, None], positions[:, None], keys), weights, 0.0)
        if MASKED:
            weights = after(products, weights)

        vs = _load(v, paging, start, stop, 0, dim, (BN, HEAD_DIM), PAGED, MASKED)
        if RESCALED:
            vs, v_factor, least = to_fp16(vs)
            v_least = tl.minimum(v_least, least)
            weights, decay, unit, lost_weights = scale_weights(weights, v_factor, decay, unit, lost_weights)
        if DOT != "fp32":
            weights = weights.to(vs.dtype)
        total = dot(weights, vs, total * decay[:, None], DOT)
    return total, top, mass, unit, (q_most, k_most, lost_weights, v_least)


@triton.jit
def _rows(first_row, rows_at, BM: tl.constexpr):
    """Each row's head and position, and whether it exists."""
    _, _, _, first_head, group, q_first, q_end = rows_at
    rows = first_row + tl.arange(0, BM)
    position = q_first + rows // group
    return first_head + rows % group, tl.minimum(position, q_end - 1), position < q_end


@triton.jit
def _fold_rows(
    first_row,
    problem,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DOT: tl.constexpr,
    PAGED: tl.constexpr,
    BE: tl.constexpr,
):
    """The state of BM rows after keys [first, stop), their scales, and which of them are doubtful."""
    q, keys, values, paging, extras, rows_at, dim, scale, first, stop, shift, behind, ahead = problem
    sequence, batch, heads, _, group, q_first, q_end = rows_at
    RESCALED: tl.constexpr = DOT == "fp16" and q[0].dtype.element_ty == tl.bfloat16
    tl.static_assert(not RESCALED or BE == 0 or BE == BN, "both loops carry the same signs")
    head, position, live = _rows(first_row, rows_at, BM)
    q_starts, q_stride = head_of(q, batch, head, DOT)
    queries = (q_starts + position.to(tl.int64) * q_stride)[:, None] + tl.arange(0, BD)[None, :]
    row_scale = tl.full((BM,), scale, tl.float32)
    signs = no_signs(BM, BN, HEAD_DIM)
    if BD == HEAD_DIM:
        queries = tl.load(queries, mask=tl.arange(0, BD)[None, :] < dim, other=0)
        if RESCALED:
            queries, q_factor, _ = to_fp16(queries)
            row_scale *= q_factor * HEADROOM
            signs = q_factor, signs[1], signs[2], signs[3]
    # A scale of zero would turn a hidden score into NaN.
    row_scale = tl.maximum(row_scale, FP32_MIN_NORMAL)
    visible = tl.maximum(position + shift - behind, 0), tl.maximum(tl.minimum(position + shift + ahead, stop - 1), -1)
    places = sequence, sequence * heads, head, position, shift

    zeros = tl.zeros((BM,), tl.float32)
    state = tl.zeros((BM, HEAD_DIM), tl.float32), zeros - float("inf"), zeros, zeros + 1.0, signs
    gap_at, gap = 0, 0
    if BE:
        first_position, last_position = _positions(first_row, group, q_first, q_end, BM)
        all_see = last_position + shift - behind, first_position + shift + ahead
        gap_at, gap = whole_tiles(first, stop, all_see[0], all_see[1], extras, BN, BE)
        state = _attend(
            state, queries, row_scale, keys, values, paging, dim, gap_at, gap_at + gap, 0, 0, visible, extras, places,
            BN, BD, DOT, PAGED, False,
        )  # fmt: skip
    total, top, mass, unit, signs = _attend(
        state, queries, row_scale, keys, values, paging, dim, first, stop, gap_at, gap, visible, extras, places,
        BE if BE else BN, BD, DOT, PAGED, True,
    )  # fmt: skip
    doubtful = tl.zeros((BM,), tl.int32)
    if RESCALED:
        doubtful = tl.where(live, doubtful_results(total, unit, signs, scale, stop - first, dim), 0)
        total *= 1.0 / WEIGHT_TOP
    return (total, unit * extras[3][2], top, mass, tl.where(has_extras(extras), 1.0, row_scale)), doubtful


@triton.jit
def _store_rows(first_row, wanted, folded, outputs, DOT: tl.constexpr, DECODE: tl.constexpr):
    out, lse, partial, has_lse, rows_at, dim, q_len, split, splits, is_invalid = outputs
    _, batch, heads, _, _, _, _ = rows_at
    total, unit, top, mass, scale = folded
    head, position, live = _rows(first_row, rows_at, total.shape[0])
    # The host cannot check lengths and pages without waiting for the GPU, so a wrong one shows in the result.
    mass = tl.where(is_invalid, float("nan"), mass)
    slots = ((batch * heads + head) * q_len + position) * splits + split
    live &= wanted
    if not DECODE or splits == 1:
        starts, stride = head_of(out, batch, head, DOT)
        rows = starts + position.to(tl.int64) * stride
        _store_result(rows, lse + slots, has_lse, live, dim, total, unit, top, mass, scale, False)
    else:
        _store_result(partial + slots * dim, lse + slots, has_lse, live, dim, total, unit, top, mass, scale, True)


@triton.jit
def attention(
    q,
    k,
    v,
    out,
    lse,
    partial,
    pages,
    query_span,
    key_span,
    extras,
    sizes,
    splits,
    has_lse,
    scale,
    HEAD_DIM: tl.constexpr,
    DECODE: tl.constexpr,
    PAGED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    DOT: tl.constexpr,
    BD: tl.constexpr = 0,
    BE: tl.constexpr = 0,
):
    """A program folds one split of a sequence's keys into BM rows.

    A sequence's last query has its last key for its own. Each sees `behind` keys before its own and `ahead` after.
    With one split it writes `out` and `lse`. DECODE allows more, whose results go to `partial` and `lse`, for `merge`.
    With PAGED, the batch strides of k and v lead from page to page, and a table lists each sequence's pages.
    BD, if set, computes the scores in slices of that width, where a whole Q tile would not fit the registers.
    BE, if set, is the width of the tiles that need a mask or `extras`, and the others then skip both.
    """
    SLICE: tl.constexpr = BD if BD else HEAD_DIM
    sequences, is_packed, kv_heads, group, runs, behind, ahead, section = sizes
    split = tl.program_id(0) % splits
    tiles = tl.cdiv(query_span[5] * group, BM)
    sequence_head, rank = locate(tl.program_id(0) // splits, sequences * kv_heads, section, tiles)
    sequence = sequence_head // kv_heads
    kv_head = sequence_head % kv_heads
    batch = tl.where(is_packed != 0, 0, sequence).to(tl.int64)
    first_row = (tiles - 1 - rank) * BM

    q_first, q_end, has_wrong_queries = span_of(query_span, sequence)
    if first_row // group >= q_end - q_first:
        return
    k_first, k_end, has_wrong_keys = span_of(key_span, sequence)
    is_invalid = has_wrong_queries | has_wrong_keys
    shift = k_end - q_end
    first_position, last_position = _positions(first_row, group, q_first, q_end, BM)
    first = tl.maximum(k_first, first_position + shift - behind)
    stop = tl.where(is_invalid, first, tl.maximum(tl.minimum(k_end, last_position + shift + ahead + 1), first))
    if DECODE:
        split_size = tl.cdiv(stop - first, splits * BN) * BN
        first = tl.minimum(first + split * split_size, stop)
        stop = tl.minimum(first + split_size, stop)

    keys = head_of(k, 0 if PAGED else batch, kv_head, DOT), k[1] * RUN
    values = head_of(v, 0 if PAGED else batch, kv_head, DOT), v[1] * RUN
    table, table_stride, page_size, page_reciprocal, page_shift, page_count = pages
    paging = table + sequence * table_stride, page_size, page_reciprocal, page_shift, page_count
    if PAGED:
        is_invalid |= _has_stray_page(paging, first, stop)  # first, since it also brings the table into the cache

    dim = runs * RUN
    rows_at = sequence, batch, kv_heads * group, kv_head * group, group, q_first, q_end
    problem = q, keys, values, paging, extras, rows_at, dim, scale, first, stop, shift, behind, ahead
    outputs = out, lse, partial, has_lse, rows_at, dim, query_span[4], split, splits, is_invalid
    folded, doubtful = _fold_rows(first_row, problem, BM, BN, SLICE, HEAD_DIM, DOT, PAGED, BE)
    _store_rows(first_row, doubtful == 0, folded, outputs, DOT, DECODE)
    if DOT == "fp16" and q[0].dtype.element_ty == tl.bfloat16:
        for index in range(groups_to_check(doubtful)):
            wanted = in_group(doubtful, index)
            if tl.max(wanted) != 0:
                start = first_row + index * GROUP
                exact, _ = _fold_rows(start, problem, GROUP, GROUP, GROUP, HEAD_DIM, "fp32", PAGED, 0)
                _store_rows(start, wanted != 0, exact, outputs, DOT, DECODE)


@triton.jit
def merge(
    partial, partial_lse, out, lse, heads, q_len, splits, runs, has_lse, MAX_SPLITS: tl.constexpr, BD: tl.constexpr
):
    """Average BD columns of one row over its splits, each weighted by its mass. `partial_lse` is in base 2."""
    row = tl.program_id(0).to(tl.int64)
    head_dim = runs * RUN
    columns = tl.program_id(1) * BD + tl.arange(0, BD)
    slots = row * splits + tl.arange(0, MAX_SPLITS)
    live = tl.arange(0, MAX_SPLITS) < splits
    logs = tl.load(partial_lse + slots, mask=live, other=-float("inf"))
    pointers = partial + slots[:, None] * head_dim + columns[None, :]
    results = tl.load(pointers, mask=live[:, None] & (columns < head_dim)[None, :], other=0.0)

    top = tl.max(logs)
    weights = tl.exp2(logs - tl.where(top == -float("inf"), 0.0, top))
    mass = tl.sum(weights)
    blind = mass == 0
    mass = tl.where(blind, 1.0, mass)
    result = tl.sum(results * (weights / mass)[:, None], 0)
    head = tl.program_id(0) // q_len
    start, stride = head_of(out, head // heads, head % heads, "native")
    pointers = start + (tl.program_id(0) % q_len).to(tl.int64) * stride + columns
    tl.store(pointers, result.to(start.dtype.element_ty), mask=columns < head_dim)
    is_wanted = (tl.program_id(1) == 0) & (has_lse != 0)
    tl.store(lse + row, tl.where(blind, float("inf"), (top + tl.log2(mass)) * LN_2), mask=is_wanted)
