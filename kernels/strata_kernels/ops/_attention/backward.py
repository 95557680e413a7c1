"""The gradients of attention. Each tile of weights is computed again from the forward pass's log-sum-exp.

With weights P, dP = dO @ V.T, and delta = the sum of dO * O over a row, the scores' gradient is dS = P * (dP - delta).
Then dQ = dS @ K, dK = dS.T @ Q and dV = P.T @ dO.

One kernel does both halves. A program owns a tile of queries or of keys, and walks over the other side. So nothing is
summed across programs, and the same inputs give the same bits.

A log-sum-exp in fp32 cannot resolve huge scores, such as those of a row that an additive mask hides whole. So the
queries' half, which runs first, sums each row's weights again, and both halves divide by that mass.

Where bf16 meets fp16 tensor cores, `stage` first scales each row into fp16, and the sums are scaled as in scaling.py.
A row that this may have spoiled is written as NaN. The same kernel then REPAIRS those, with fp32 multiply-adds.
"""

import triton
import triton.language as tl

from strata_kernels.ops._attention.scaling import NEGLIGIBLE, WEIGHT_TOP, scale_weights
from strata_kernels.ops._attention.scores import (
    LOG2_E,
    after,
    biased,
    capped,
    head_of,
    hide,
    is_kept,
    locate,
    span_of,
    whole_tiles,
)
from strata_kernels.ops._numerics.kernel import dot, dot_rows, power_of_two, store_rounded, widen
from strata_kernels.ops._scaling.kernel import RUN, loses_digits, shift_for

SLACK = tl.constexpr(2.0**-20)  # as a fraction of a score. It is more than the two passes can differ by


@triton.jit
def _rows_of(tensor, rows, heads, length):
    """Pointers to rows that are counted through the whole tensor."""
    head = rows // length
    start, stride = head_of(tensor, head // heads, head % heads, "fp32")
    return (start + rows % length * stride)[:, None]


@triton.jit
def prepare(out, d_out, lse, d_lse, bases, deltas, count, heads, length, runs, has_d_lse, BM: tl.constexpr):
    """For each query, what its scores are reduced by before the exponential, and its delta."""
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), count - 1)
    results = _rows_of(out, rows, heads, length)
    gradients = _rows_of(d_out, rows, heads, length)
    products = tl.zeros((BM, 64), tl.float32)
    for first in range(0, runs * RUN, 64):
        columns = first + tl.arange(0, 64)[None, :]
        live = columns < runs * RUN
        products += widen(tl.load(results + columns, live, 0)) * widen(tl.load(gradients + columns, live, 0))
    tl.store(deltas + rows, tl.sum(products, 1) - tl.load(d_lse + rows, mask=has_d_lse != 0, other=0))
    logs = tl.load(lse + rows) * LOG2_E
    tl.store(bases + rows, logs * tl.where(logs > 0, 1 - SLACK, 1 + SLACK))


@triton.jit
def stage(x, out, factors, count, heads, length, runs, BM: tl.constexpr):
    """Each bf16 row as fp16, and the factor that restores it. That is NaN if an element loses digits."""
    rows = tl.minimum(tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), count - 1)
    source = _rows_of(x, rows, heads, length)
    target = out.to(tl.pointer_type(tl.float16)) + rows[:, None] * (runs * RUN)
    peaks = tl.zeros((BM, 64), tl.float32)
    for first in range(0, runs * RUN, 64):
        columns = first + tl.arange(0, 64)[None, :]
        peaks = tl.maximum(peaks, tl.abs(widen(tl.load(source + columns, columns < runs * RUN, 0))))
    shifts = shift_for(tl.max(peaks, 1))
    losses = tl.zeros((BM, 64), tl.int32)
    for first in range(0, runs * RUN, 64):
        columns = first + tl.arange(0, 64)[None, :]
        values = widen(tl.load(source + columns, columns < runs * RUN, 0))
        scaled = values * power_of_two(-shifts)[:, None]
        tl.store(target + columns, scaled.to(tl.float16), columns < runs * RUN)
        losses |= loses_digits(values, scaled).to(tl.int32)
    tl.store(factors + rows, tl.where(tl.max(losses, 1) != 0, float("nan"), power_of_two(shifts)))


@triton.jit
def _tile(source, start, end, column, dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Its pointers, and which of them exist."""
    head, stride = source
    rows = tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    return head + tl.cast(start, tl.int64) * stride + (rows * stride + columns), (rows < end - start) & (columns < dim)


@triton.jit
def _load(source, start, end, column, dim, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, live = _tile(source, start, end, column, dim, ROWS, COLUMNS)
    return tl.load(pointers, mask=live, other=0)


@triton.jit
def _pair(first, second, batch, head, DOT: tl.constexpr, STAGED: tl.constexpr):
    """One side's heads: of Q and dO, or of K and V."""
    left, left_stride = head_of(first, batch, head, DOT)
    right, right_stride = head_of(second, batch, head, DOT)
    if STAGED:
        left = left.to(tl.pointer_type(tl.float16))
        right = right.to(tl.pointer_type(tl.float16))
    return (left, left_stride), (right, right_stride)


@triton.jit
def _facts(pointer, start, end, COUNT: tl.constexpr):
    return tl.load(pointer + start + tl.arange(0, COUNT), mask=tl.arange(0, COUNT) < end - start, other=0)


@triton.jit
def _factors(pointers, head_start, start, end, COUNT: tl.constexpr):
    """Those of one side's pair. A NaN in either goes to the second, since the scores' clamp would drop it."""
    first = _facts(pointers[0] + head_start, start, end, COUNT)
    return first, _facts(pointers[1] + head_start, start, end, COUNT) + first * 0.0


@triton.jit
def _no_sums(BM: tl.constexpr, BO: tl.constexpr):
    """Sums, the unit that they count in, and the most that their weights have lost."""
    zeros = tl.zeros((BM,), tl.float32)
    return tl.zeros((BM, BO), tl.float32), zeros, zeros


@triton.jit
def _add_product(sums, weights, tile, factors, DOT: tl.constexpr, STAGED: tl.constexpr):
    total, unit, lost = sums
    if STAGED:
        weights, decay, unit, lost = scale_weights(weights, factors, 1.0, unit, lost)
        total *= decay[:, None]
    if DOT != "fp32":
        weights = weights.to(tile.dtype)
    return dot(weights, tile, total, DOT), unit, lost


@triton.jit
def _store(target, sums, factors, wanted, start, end, column, dim, STAGED: tl.constexpr):
    total, unit, lost = sums
    pointers, live = _tile(target, start, end, column, dim, total.shape[0], total.shape[1])
    if STAGED:
        sizes = tl.abs(total)
        is_sound = (sizes < float("inf")) & ((lost * WEIGHT_TOP)[:, None] <= sizes * NEGLIGIBLE)
        is_unused = column + tl.arange(0, total.shape[1])[None, :] >= dim
        is_doubtful = tl.max(tl.where(is_sound | is_unused, 0, 1), 1) != 0
        total = total * tl.where(is_doubtful, float("nan"), factors * (1.0 / WEIGHT_TOP))[:, None] * unit[:, None]
    else:
        total *= factors[:, None]
    store_rounded(pointers, total, live & wanted[:, None])


@triton.jit
def _has_nan(target, start, end, column, dim, BM: tl.constexpr, BO: tl.constexpr):
    values = widen(_load(target, start, end, column, dim, BM, BO))
    return tl.max((values != values).to(tl.int32), 1)


@triton.jit
def _products(own, other, dim, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, DOT: tl.constexpr):
    """Of each side's first tiles and of their second, in slices. A side is its two heads, its first row and its end."""
    scores = tl.zeros((BM, BN), tl.float32)
    d_weights = tl.zeros((BM, BN), tl.float32)
    for column in range(0, dim, BD):
        ours = _load(own[0][0], own[1], own[2], column, dim, BM, BD)
        scores = dot_rows(ours, _load(other[0][0], other[1], other[2], column, dim, BN, BD), scores, DOT)
        ours = _load(own[0][1], own[1], own[2], column, dim, BM, BD)
        d_weights = dot_rows(ours, _load(other[0][1], other[1], other[2], column, dim, BN, BD), d_weights, DOT)
    return scores, d_weights


@triton.jit
def _walk(
    state,
    ours,
    theirs,
    places,
    extras,
    scale,
    first,
    stop,
    gap_at,
    gap,
    OF_KEYS: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    DOT: tl.constexpr,
    STAGED: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Adds the other side's rows [first, stop), but for `gap` of them from `gap_at` on, to the sums.

    Only the MASKED loop applies `extras`.
    """
    sums, second_sums, mass = state
    own, own_tiles, own_factors, base, delta = ours
    other, other_factors, query_facts, facts_at = theirs
    sequence, head, head_number, own_rows, shift, visible, column, dim = places
    BM: tl.constexpr = sums[0].shape[0]
    WIDTH: tl.constexpr = sums[0].shape[1]
    for step in range(first, stop - gap, BN):
        start = step + tl.where(step >= gap_at, gap, 0)
        end = stop if MASKED else start + BN
        if BD:
            scores, d_weights = _products(own, (other, start, end), dim, BM, BN, BD, DOT)
        else:
            tile = _load(other[0], start, end, 0, dim, BN, WIDTH)
            second_tile = _load(other[1], start, end, 0, dim, BN, WIDTH)
            scores = dot_rows(own_tiles[0], tile, tl.zeros((BM, BN), tl.float32), DOT)
            d_weights = dot_rows(own_tiles[1], second_tile, tl.zeros((BM, BN), tl.float32), DOT)
        factors = 1.0, 1.0
        if STAGED:
            factors = _factors(other_factors, facts_at, start, end, BN)
            scores = scores * own_factors[0][:, None] * factors[0][None, :]
            d_weights = d_weights * own_factors[1][:, None] * factors[1][None, :]
        bases = _facts(query_facts[0] + facts_at, start, end, BN)[None, :] if OF_KEYS else base[:, None]
        deltas = _facts(query_facts[1] + facts_at, start, end, BN)[None, :] if OF_KEYS else delta[:, None]

        scores *= scale * LOG2_E
        if MASKED:
            other_rows = tl.minimum(start + tl.arange(0, BN), stop - 1)[None, :]
            queries = other_rows if OF_KEYS else own_rows[:, None]
            keys = own_rows[:, None] if OF_KEYS else other_rows
            soft = capped(scores, extras)
            tanh = soft * tl.where(extras[0] != 0, 1.0 / extras[0], 0.0)
            scores = after(scores, biased(soft, extras, sequence, head, queries, keys, shift))
            exponents = hide(scores - bases, start, visible[0], visible[1])
        else:
            exponents = scores - bases
        weights = tl.exp2(tl.minimum(exponents, 1.0))
        if OF_KEYS:
            weights *= _facts(query_facts[2] + facts_at, start, end, BN)[None, :]
        else:
            mass += tl.sum(weights, 1)
        if MASKED:
            kept = tl.full((BM, BN), 1.0, tl.float32)
            if extras[3][1] != 0:
                kept = tl.where(is_kept(extras, head_number, queries, keys), extras[3][2], 0.0)
            d_scores = weights * (d_weights * kept - deltas) * (1.0 - tanh * tanh)
            weights *= kept
        else:
            d_scores = weights * (d_weights - deltas)

        if BD:
            tile = _load(other[0], start, end, column, dim, BN, WIDTH)
        sums = _add_product(sums, d_scores, tile, factors[0], DOT, STAGED)
        if OF_KEYS:
            if BD:
                second_tile = _load(other[1], start, end, column, dim, BN, WIDTH)
            second_sums = _add_product(second_sums, weights, second_tile, factors[1], DOT, STAGED)
    return sums, second_sums, mass


@triton.jit
def gradients(
    q,
    k,
    v,
    d_out,
    out,
    second_out,
    query_facts,
    query_factors,
    key_factors,
    query_span,
    key_span,
    extras,
    sizes,
    scale,
    OF: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    DOT: tl.constexpr,
    BE: tl.constexpr = 0,
    BD: tl.constexpr = 0,
    BO: tl.constexpr = 0,
    REPAIRS: tl.constexpr = False,
):
    """A program computes BM rows of dQ in `out`, or of dK there and of dV in `second_out`.

    BE and BD are as in the forward pass. With BD, BO gives a program only that many columns.
    """
    OF_KEYS: tl.constexpr = OF == "keys"
    STAGED: tl.constexpr = DOT == "fp16" and out[0].dtype.element_ty == tl.bfloat16
    WIDTH: tl.constexpr = BO if BO else HEAD_DIM
    sequences, is_packed, kv_heads, group, runs, behind, ahead, section = sizes
    dim = runs * RUN
    heads = kv_heads * group
    own_heads = kv_heads if OF_KEYS else heads
    tiles = tl.cdiv(key_span[5] if OF_KEYS else query_span[5], BM)
    slices = tl.cdiv(dim, WIDTH) if BO else 1
    column = tl.program_id(0) % slices * WIDTH
    sequence_head, rank = locate(tl.program_id(0) // slices, sequences * own_heads, section, tiles)
    sequence = sequence_head // own_heads
    own_head = sequence_head % own_heads
    batch = tl.where(is_packed != 0, 0, sequence).to(tl.int64)

    q_first, q_end, has_wrong_queries = span_of(query_span, sequence)
    k_first, k_end, has_wrong_keys = span_of(key_span, sequence)
    shift = k_end - q_end
    # A row of our own sees the other side's from `low` to `high` places after it.
    if OF_KEYS:
        own_start, own_end, other_first, other_end = k_first + rank * BM, k_end, q_first, q_end
        low, high = -shift - ahead, behind - shift
    else:
        own_start, own_end, other_first, other_end = q_first + (tiles - 1 - rank) * BM, q_end, k_first, k_end
        low, high = shift - behind, shift + ahead
    if own_start >= own_end:
        return
    own_last = tl.minimum(own_start + BM, own_end) - 1
    own_rows = tl.minimum(own_start + tl.arange(0, BM), own_last)
    first = tl.maximum(other_first, own_start + low)
    stop = tl.maximum(tl.minimum(other_end, own_last + high + 1), first)
    visible = tl.maximum(own_rows + low, 0), tl.maximum(tl.minimum(own_rows + high, stop - 1), -1)
    gap_at, gap = 0, 0
    if BE:
        gap_at, gap = whole_tiles(first, stop, own_last + low, own_start + high, extras, BN, BE)

    targets = _pair(out, second_out, batch, own_head, DOT, False)
    wanted = tl.full((BM,), True, tl.int1)
    if REPAIRS:
        has_nan = _has_nan(targets[0], own_start, own_end, column, dim, BM, WIDTH)
        has_nan |= _has_nan(targets[1], own_start, own_end, column, dim, BM, WIDTH)
        if tl.max(has_nan) == 0:
            return
        wanted = has_nan != 0

    own_tiles, own_factors, base, delta = 0, 0, 0, 0
    if OF_KEYS:
        own = _pair(k, v, batch, own_head, DOT, STAGED)
        own_facts = (batch * kv_heads + own_head) * key_span[4]
    else:
        own = _pair(q, d_out, batch, own_head, DOT, STAGED)
        own_facts = (batch * heads + own_head) * query_span[4]
        base = _facts(query_facts[0] + own_facts, own_start, own_end, BM)
        delta = _facts(query_facts[1] + own_facts, own_start, own_end, BM)
    if STAGED:
        own_factors = _factors(key_factors if OF_KEYS else query_factors, own_facts, own_start, own_end, BM)
    if not BD:
        own_tile = _load(own[0], own_start, own_end, 0, dim, BM, WIDTH)
        own_tiles = own_tile, _load(own[1], own_start, own_end, 0, dim, BM, WIDTH)
    ours = (own, own_start, own_end), own_tiles, own_factors, base, delta

    state = _no_sums(BM, WIDTH), _no_sums(BM, WIDTH), tl.zeros((BM,), tl.float32)
    for member in range(group if OF_KEYS else 1):
        if OF_KEYS:
            head = own_head * group + member
            facts_at = (batch * heads + head) * query_span[4]
            theirs = _pair(q, d_out, batch, head, DOT, STAGED), query_factors, query_facts, facts_at
        else:
            head = own_head
            facts_at = (batch * kv_heads + head // group) * key_span[4]
            theirs = _pair(k, v, batch, head // group, DOT, STAGED), key_factors, query_facts, facts_at
        places = sequence, head, sequence * heads + head, own_rows, shift, visible, column, dim
        if BE:
            state = _walk(
                state, ours, theirs, places, extras, scale, gap_at, gap_at + gap, 0, 0,
                OF_KEYS, BN, BD, DOT, STAGED, False,
            )  # fmt: skip
        state = _walk(
            state, ours, theirs, places, extras, scale, first, stop, gap_at, gap,
            OF_KEYS, BE if BE else BN, BD, DOT, STAGED, True,
        )  # fmt: skip

    sums, second_sums, mass = state
    factors = tl.full((BM,), 1.0, tl.float32) * tl.where(has_wrong_queries | has_wrong_keys, float("nan"), 1.0)
    if OF_KEYS:
        _store(targets[1], second_sums, factors, wanted, own_start, own_end, column, dim, STAGED)
    else:
        factors *= tl.where(base != base, float("nan"), tl.where(mass > 0, 1.0 / mass, 0.0))
        is_written = wanted & (tl.arange(0, BM) < own_end - own_start) & (column == 0)
        tl.store(query_facts[2] + own_facts + own_rows, factors, mask=is_written)
    _store(targets[0], sums, factors * scale, wanted, own_start, own_end, column, dim, STAGED)
