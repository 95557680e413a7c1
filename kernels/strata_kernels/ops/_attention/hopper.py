"""Prefill for Hopper, in Gluon, because it needs warps with different jobs.

One warp has TMA load K and V into a ring of buffers. Two groups of four warps each fold them into half of a tile's
rows. A group starts a block's scores and the previous block's product with V, and takes the softmax while that runs.
With BATON, the groups take turns to start their products. The rows and the state are those of kernel.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from strata_kernels.ops._attention.kernel import FP32_MIN_NORMAL, normalized, softmax_step
from strata_kernels.ops._scaling.kernel import RUN

ROWS = gl.constexpr(64)  # of a group of warps
IN_MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


@gluon.constexpr_function
def _sums_layout(width):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(COUNT):
        mbarrier.init(barriers.index(each), ARRIVALS)
    return barriers


@gluon.jit
def _ring(source, STAGES: gl.constexpr):
    """Buffers for a descriptor's blocks, the barriers that say each is full, and those that say it is free."""
    buffers = gl.allocate_shared_memory(
        source.dtype, [STAGES, 1, 1, source.block_shape[2], source.block_shape[3]], source.layout
    )
    return buffers, _barriers(STAGES, 1), _barriers(STAGES, 2)


@gluon.jit
def _fill(ring, step, source, place):
    buffers, full, free = ring
    slot, lap = step % buffers.shape[0], step // buffers.shape[0]
    mbarrier.wait(free.index(slot), (lap & 1) ^ 1)
    mbarrier.expect(full.index(slot), source.block_type.nbytes)
    tma.async_load(source, place, full.index(slot), buffers.index(slot))


@gluon.jit
def _take(ring, step):
    buffers, full, _ = ring
    slot, lap = step % buffers.shape[0], step // buffers.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return buffers.index(slot).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def _release(ring, step):
    mbarrier.arrive(ring[2].index(step % ring[0].shape[0]))


@gluon.jit
def _jobs_of_head(sizes):
    """Causal tiles differ in cost. If they are paired, a job is a long one and a short one, so all cost the same."""
    tiles = gl.cdiv(sizes[2] * sizes[3], 2 * ROWS)
    paired = sizes[7]
    return (tiles + paired) >> paired, tiles


@gluon.jit
def _turns(sizes):
    return gl.cdiv(sizes[0] * _jobs_of_head(sizes)[0] - gl.program_id(0), gl.num_programs(0)) << sizes[7]


@gluon.jit
def _tile(turn, sizes, BN: gl.constexpr):
    """A program's tile in this turn: its batch and KV head as one number, its first row, and its blocks of keys."""
    group, q_len, k_len, _, causal, paired = sizes[2:]
    jobs, tiles = _jobs_of_head(sizes)
    job = (turn >> paired) * gl.num_programs(0) + gl.program_id(0)
    # Of an odd number of paired tiles, the shortest is computed twice.
    tile = gl.where(turn & paired != 0, gl.maximum(job % jobs - tiles % 2, 0), tiles - 1 - job % jobs)
    stop = gl.minimum((tile * 2 * ROWS + 2 * ROWS - 1) // group, q_len - 1) + k_len - q_len * causal + 1
    return job // jobs, tile * 2 * ROWS, gl.cdiv(gl.maximum(gl.minimum(k_len, stop), 1), BN)


@gluon.jit
def _load(k, v, keys, values, sizes):
    BN: gl.constexpr = k.block_shape[2]
    step = 0
    for turn in range(_turns(sizes)):
        batch_head, _, blocks = _tile(turn, sizes, BN)
        for block in range(blocks):
            place = [batch_head // sizes[1], batch_head % sizes[1], block * BN, 0]
            _fill(keys, step + block, k, place)
            _fill(values, step + block, v, place)
        step += blocks


@gluon.jit
def _start_scores(queries, keys, step):
    BN: gl.constexpr = keys[0].shape[3]
    unused = gl.zeros([ROWS, BN], gl.float32, _sums_layout(BN))
    return warpgroup_mma(queries, _take(keys, step).permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _hide(scores, last_visible):
    keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
    return gl.where(keys[None, :] <= last_visible[:, None], scores, -float("inf"))


@gluon.jit
def _as_operand(weights, total, dtype: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def _for_rows_of(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def _fold_block(
    state,
    queries,
    keys,
    values,
    batons,
    step,
    scale,
    last_visible,
    HALF: gl.constexpr,
    MASKED: gl.constexpr,
    BATON: gl.constexpr,
):
    total, weights, top, mass, beat = state
    if BATON:
        mbarrier.wait(batons.index(HALF), (beat & 1) ^ (1 - HALF))
    scores = _start_scores(queries, keys, step)
    total = warpgroup_mma(weights, _take(values, step - 1), total, is_async=True)
    if BATON:
        mbarrier.arrive(batons.index(1 - HALF))
    scores = warpgroup_mma_wait(1, [scores])
    _release(keys, step)
    if MASKED:
        scores = _hide(scores, last_visible)
    later, decay, top, mass = softmax_step(scores, scale, top, mass)
    _take(values, step - 1)  # it is there already, but the branch keeps ptxas from waiting before the softmax
    total, weights = warpgroup_mma_wait(0, [total, weights])
    _release(values, step - 1)
    return total * _for_rows_of(decay, total)[:, None], _as_operand(later, total, weights.dtype), top, mass, beat + 1


@gluon.jit
def _rows(first_row, sizes, LAYOUT: gl.constexpr):
    """Each row's position, its head within the group, and whether it exists."""
    group, q_len = sizes[2], sizes[3]
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return gl.minimum(rows // group, q_len - 1), rows % group, rows < q_len * group


@gluon.jit
def _rows_in(tensor, batch_head, member, position, sizes):
    pointer, batch_stride, head_stride, stride = tensor
    kv_heads, group = sizes[1], sizes[2]
    head = batch_head % kv_heads * group + member
    offsets = batch_head // kv_heads * batch_stride + head * head_stride + position.to(gl.int64) * stride
    return pointer + (offsets * RUN)[:, None]


@gluon.jit
def _fold(q, results, queries, keys, values, batons, sizes, scale, HALF: gl.constexpr, BATON: gl.constexpr):
    BN: gl.constexpr = keys[0].shape[3]
    HEAD_DIM: gl.constexpr = queries.shape[1]
    group, q_len, k_len, dim, causal = sizes[2:7]
    out, lse, has_lse = results
    columns = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, IN_MEMORY))[None, :]
    step = 0
    beat = 0
    diagonal = k_len - q_len * causal
    for turn in range(_turns(sizes)):
        batch_head, first_row, blocks = _tile(turn, sizes, BN)
        first_row += HALF * ROWS
        position, member, live = _rows(first_row, sizes, IN_MEMORY)
        queries.store(gl.load(_rows_in(q, batch_head, member, position, sizes) + columns, mask=columns < dim, other=0))
        fence_async_shared()

        last_visible = gl.minimum(_rows(first_row, sizes, _sums_layout(BN))[0] + diagonal, k_len - 1)
        unmasked = gl.maximum(gl.minimum(k_len, gl.minimum(first_row // group, q_len - 1) + diagonal + 1) // BN, 1)
        total = gl.zeros([ROWS, HEAD_DIM], gl.float32, _sums_layout(HEAD_DIM))
        mass = gl.zeros([ROWS], gl.float32, last_visible.type.layout)
        scales = mass + gl.maximum(scale, FP32_MIN_NORMAL)
        scores = warpgroup_mma_wait(0, [_start_scores(queries, keys, step)])
        _release(keys, step)
        first, _, top, mass = softmax_step(_hide(scores, last_visible), scales, mass - float("inf"), mass)
        state = total, _as_operand(first, total, queries.dtype), top, mass, beat
        for block in range(1, unmasked):
            state = _fold_block(state, queries, keys, values, batons, step + block, scales, 0, HALF, False, BATON)
        for block in range(unmasked, blocks):
            state = _fold_block(
                state, queries, keys, values, batons, step + block, scales, last_visible - block * BN, HALF, True, BATON
            )
        total, weights, top, mass, beat = state
        step += blocks
        total = warpgroup_mma(weights, _take(values, step - 1), total)
        _release(values, step - 1)

        factors, logs = normalized(top, mass, scales, False)
        position, member, live = _rows(first_row, sizes, _sums_layout(BN))
        gl.store(lse + (batch_head.to(gl.int64) * group + member) * q_len + position, logs, mask=live & (has_lse != 0))
        # Through Q's buffer, so that each thread stores 16 bytes.
        queries.store((total * _for_rows_of(factors, total)[:, None]).to(queries.dtype))
        position, member, live = _rows(first_row, sizes, IN_MEMORY)
        results_at = _rows_in(out, batch_head, member, position, sizes) + columns
        gl.store(results_at, queries.load(IN_MEMORY), mask=live[:, None] & (columns < dim))


@gluon.jit
def attention_tma(
    q,
    k,
    v,
    out,
    lse,
    batch_heads,
    kv_heads,
    group,
    q_len,
    k_len,
    dim,
    causal,
    paired,
    has_lse,
    scale,
    HEAD_DIM: gl.constexpr,
    TMA: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    STAGES: gl.constexpr,
    BATON: gl.constexpr,
):
    """k and v are tensor descriptors, which give zeros outside their tensors. A program takes several tiles."""
    gl.static_assert(BM == 2 * ROWS)
    Q_LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, HEAD_DIM], k.dtype)
    upper = gl.allocate_shared_memory(k.dtype, [ROWS, HEAD_DIM], Q_LAYOUT)
    lower = gl.allocate_shared_memory(k.dtype, [ROWS, HEAD_DIM], Q_LAYOUT)
    keys = _ring(k, STAGES)
    values = _ring(v, STAGES)
    batons = _barriers(2, 1)
    sizes = batch_heads, kv_heads, group, q_len, k_len, dim, causal, paired
    results = (out, lse, has_lse)
    gl.warp_specialize(
        [
            (_fold, (q, results, upper, keys, values, batons, sizes, scale, 0, BATON)),
            (_fold, (q, results, lower, keys, values, batons, sizes, scale, 1, BATON)),
            (_load, (k, v, keys, values, sizes)),
        ],
        [4, 1],
        [232, 40],
    )
