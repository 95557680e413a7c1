"""The kernels that the start-up and launch benchmarks run, through Triton's JIT and from a cache."""

import triton
import triton.language as tl


@triton.jit
def norm(x, weight, out, eps, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    scaled = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + tl.arange(0, WIDTH))
    tl.store(out + at, scaled)


@triton.jit
def matmul(a, b, out, size, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, size, 64):
        inner = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * size + inner[None, :])
        total = tl.dot(left, tl.load(b + inner[:, None] * size + columns[None, :]), total)
    tl.store(out + rows[:, None] * size + columns[None, :], total)


@triton.jit
def attention(q, k, v, out, length, DIM: tl.constexpr):
    head, dims = tl.program_id(1) * length * DIM, tl.arange(0, DIM)[None, :]
    rows = head + (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None] * DIM + dims
    queries = tl.load(q + rows)
    peak, mass = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    total = tl.zeros((64, DIM), tl.float32)
    for start in range(0, length, 64):
        block = head + (start + tl.arange(0, 64))[:, None] * DIM + dims
        scores = tl.dot(queries, tl.trans(tl.load(k + block))) * DIM**-0.5
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = tl.dot(weights.to(tl.float16), tl.load(v + block), total * fade[:, None])
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
    tl.store(out + rows, total / mass[:, None])


@triton.jit
def add(x, y, out, n, factor, TAG: tl.constexpr):
    """TAG changes no code. It lets a benchmark make a cache with any number of variants."""
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + at, tl.load(x + at, at < n) + factor * tl.load(y + at, at < n), at < n)
