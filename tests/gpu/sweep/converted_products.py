"""Pipelined products whose left operand is changed after its load, so that wgmma reads it from registers."""

import triton
import triton.language as tl


@triton.jit
def converted_product(left, right, out, N, K, TILE: tl.constexpr, STAGES: tl.constexpr):
    BM: tl.constexpr = TILE // 1_000_000
    BN: tl.constexpr = TILE // 1000 % 1000
    BK: tl.constexpr = TILE % 1000
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    depth = tl.arange(0, BK)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        a = tl.load(left + rows[:, None] * K + (start + depth)[None, :])
        b = tl.load(right + (start + depth)[:, None] + columns[None, :] * K)
        a = -a if a.dtype == b.dtype else a.to(b.dtype)
        total = tl.dot(a, b, total)
    tl.store(out + rows[:, None] * N + columns[None, :], total)
