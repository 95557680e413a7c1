"""Kernels that are written for a newer card, each with something that an old one lacks."""

import triton
import triton.language as tl


@triton.jit
def convert(source, target):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@triton.jit
def product(left, right, out, K, FORM: tl.constexpr, SIDE: tl.constexpr, BK: tl.constexpr):
    """A program multiplies one pair of matrices, and adds that to `out`. The right one is stored transposed."""
    side, inner = tl.program_id(0) * SIDE + tl.arange(0, SIDE), tl.arange(0, BK)
    at = side[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.load(out + at)
    lefts = left + side[:, None] * K + inner[None, :]
    for start in range(0, K, BK):
        live = start + inner < K
        a = tl.load(lefts, live[None, :], 0.0, eviction_policy="evict_last")
        if FORM == "transposed":
            b = tl.trans(tl.load(right + side[:, None] * K + start + inner[None, :], live[None, :], 0.0))
        else:
            b = tl.load(right + side[None, :] * K + start + inner[:, None], live[:, None], 0.0, cache_modifier=".cg")
        if FORM == "batched":
            both = tl.dot(a.reshape(2, SIDE // 2, BK), b[None].broadcast_to(2, BK, SIDE), out_dtype=total.dtype)
            total += both.reshape(SIDE, SIDE)
        else:
            total = tl.dot(a, b, total, out_dtype=total.dtype)
        if FORM == "stored":  # so the loop cannot be run twice, or load early
            tl.store(out + at, total, eviction_policy="evict_first")
        lefts += BK
    tl.store(out + at, total)


@triton.jit
def contend(values, cells, seen, SEM: tl.constexpr, SCOPE: tl.constexpr):
    """Every program works on the same rows of 64 cells."""
    at = tl.arange(0, 64)
    mine, own_row = tl.load(values + tl.program_id(0) * 64 + at), seen + tl.program_id(0) * 192 + at
    tl.atomic_add(cells + at, mine, at % 3 != 0, sem=SEM, scope=SCOPE)
    tl.store(own_row, tl.atomic_add(cells + 64 + at, tl.full([64], 1, mine.dtype), sem=SEM, scope=SCOPE))
    tl.store(own_row + 64, tl.atomic_cas(cells + 128 + at, tl.zeros_like(mine), mine, sem=SEM, scope=SCOPE))
    if mine.dtype.primitive_bitwidth > 16:
        tl.store(own_row + 128, tl.atomic_xchg(cells + 192 + at, mine, sem=SEM, scope=SCOPE))
        tl.atomic_max(cells + 256 + at, mine, sem=SEM, scope=SCOPE)
        tl.atomic_min(cells + 320 + at, -mine, sem=SEM, scope=SCOPE)
    if mine.dtype.is_int() and mine.dtype.primitive_bitwidth > 16:
        tl.atomic_xor(cells + 384 + at, mine, sem=SEM, scope=SCOPE)


@triton.jit
def take_turns(total, turn):
    """Each program waits for the one before, so a lost or stale write shows."""
    while tl.atomic_add(turn, 0, sem="acquire") != tl.program_id(0):
        pass
    at = tl.arange(0, 256)
    tl.store(total + at, tl.load(total + at) * 3 + at + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(turn, tl.program_id(0) + 1, sem="release")


@triton.jit
def _asm(text: tl.constexpr, x, y):
    return tl.inline_asm_elementwise(text, "=r,r,r", [x, y], tl.int32, True, 1)


@triton.jit
def newer_instructions(left, right, out, count):
    at = tl.program_id(0) * 256 + tl.arange(0, 256)
    x, y, out = tl.load(left + at), tl.load(right + at), out + at
    tl.store(out, _asm("tanh.approx.f32 $0, $1;", x, y))
    tl.store(out + count, _asm("tanh.approx.f16x2 $0, $1;", x, y))
    tl.store(out + 2 * count, _asm("ex2.approx.f16x2 $0, $1;", x, y))
    tl.store(out + 3 * count, _asm("max.NaN.f32 $0, $1, $2;", x, y))
    tl.store(out + 4 * count, _asm("cvt.rn.f16x2.f32 $0, $1, $2;", x, y))
    tl.store(out + 5 * count, _asm("cvt.rn.bf16x2.f32 $0, $1, $2;", x, y))
    tl.store(out + 6 * count, _asm("nanosleep.u32 1; dp4a.s32.u32 $0, $1, $2, $1;", x, y))
    tl.store(out + 7 * count, _asm("{ .reg .b16 h; cvt.rz.bf16.f32 h, $1; mov.b32 $0, {h, h}; }", x, y))


@triton.jit
def crowded(source, target):
    """It holds 32,768 values at once, which the registers of two warps cannot."""
    at = tl.arange(0, 32768)
    values = tl.load(source + at)
    tl.store(target + at, values - tl.max(values))


@triton.jit
def microscaled(left, right, scales, out, LEFT: tl.constexpr, RIGHT: tl.constexpr):
    """Both operands have 32 rows of 64 values, with a scale for every 32."""
    side, depth, pair = tl.arange(0, 32), tl.arange(0, 64), tl.arange(0, 2)
    width: tl.constexpr = 32 if RIGHT == "e2m1" else 64
    a = tl.load(left + side[:, None] * 64 + depth[None, :])
    b = tl.load(right + side[None, :] * 64 + tl.arange(0, width)[:, None])
    scales += side[:, None] * 2 + pair[None, :]
    total = tl.dot_scaled(a, tl.load(scales), LEFT, b, tl.load(scales + 64), RIGHT)
    tl.store(out + side[:, None] * 32 + side[None, :], total)


@triton.jit
def chained(left, right, out, count):
    """As attention does, it multiplies by two tiles of its own in every turn. Turing's shared memory lacks room."""
    rows, side = tl.arange(0, 128)[:, None] * 128, tl.arange(0, 128)[None, :]
    first, second = tl.load(left + rows + side), tl.load(left + 128 * 128 + rows + side)
    total = tl.zeros((128, 128), tl.float32)
    for turn in range(count):
        tile = tl.load(right + (turn * 16 + tl.arange(0, 16))[:, None] * 128 + side)
        weights = tl.dot(first, tl.trans(tile)) - 2 * tl.dot(second, tl.trans(tile))
        total = tl.dot(weights.to(tl.float16), tile, total)
    tl.store(out + rows + side, total)


@triton.jit
def beside_a_product(left, right, whole, out, product):
    """The product sends all of this to Volta's older back end, which has no bf16."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x, y = tl.load(left + at), tl.load(right + at, at % 7 != 0, other=-0.3)
    count = tl.num_programs(0) * 1024
    tl.store(out + at, x + y)
    tl.store(out + count + at, x * y)
    tl.store(out + 2 * count + at, tl.where(x < y, tl.abs(x), float("-inf")))
    tl.store(out + 3 * count + at, tl.load(whole + at).to(tl.bfloat16))
    tl.store(out + 4 * count + at, tl.load(whole + at).to(tl.float32, bitcast=True).to(tl.bfloat16))
    tile = tl.load(product + at).to(tl.float16)
    tl.store(product + at, tl.dot(tile, tile))
