"""Kernels that no test records or builds."""

import triton
import triton.language as tl

STEP = tl.constexpr(1)


@triton.jit
def bumped(x):
    return x + STEP


@triton.jit
def bump(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, bumped(tl.load(x + at, at < n)), at < n)


@triton.jit
def count(values, bins, BLOCK: tl.constexpr):
    tl.atomic_add(bins + tl.load(values + tl.arange(0, BLOCK)), 1)


@triton.jit
def product(left, right, out, depth, M: tl.constexpr, K: tl.constexpr):
    side, inner = tl.arange(0, M), tl.arange(0, K)
    total = tl.zeros((M, M), tl.float32)
    for step in range(depth):
        a = tl.load(left + step * M * K + side[:, None] * K + inner[None, :])
        b = tl.load(right + step * M * K + inner[:, None] * M + side[None, :])
        total = tl.dot(a, b, total)
    tl.store(out + side[:, None] * M + side[None, :], total)


@triton.jit
def shuffle(x, order, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    values = tl.load(x + at)
    shuffled = tl.gather(values, tl.load(order + at), 0)
    tl.store(x + at, shuffled)


@triton.jit
def by_assembly(x, CODE: tl.constexpr):
    at = tl.arange(0, 128)
    value = tl.load(x + at)
    result = tl.inline_asm_elementwise(CODE, "=r,r", [value], tl.int32, False, 1)
    tl.store(x + at, result)


@triton.jit
def scaled(x, SETTINGS: tl.constexpr):
    tl.store(x, tl.load(x) * SETTINGS.factor)


@triton.jit
def checked(x, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    tl.store(x + tl.arange(0, BLOCK), 1.0)


@triton.jit
def annotated(x, flag: tl.int1, small: tl.int8, seed: tl.uint32):
    tl.store(x, small + seed, flag)


@triton.jit
def for_each_block(x, BLOCKS: tl.constexpr):
    tl.store(x + tl.program_id(0), 1.0)
