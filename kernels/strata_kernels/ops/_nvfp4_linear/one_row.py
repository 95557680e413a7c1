"""The NVFP4 product for one token, with fp32 multiply-adds. kernel.py explains the codes' and the scales' units.

A thread has one block of each weight row and that block's x, so nothing leaves its registers until the end. The steps
are PTX because LLVM pairs the 16-bit values of different rows, and then spends half its time on moves.
"""

import triton
import triton.language as tl

_HALVES_TO_FP32 = tl.constexpr(
    "{ .reg .b16 a, b, c, d; mov.b64 {a, b, c, d}, $4; "
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)
_BF16_TO_FP32 = tl.constexpr(
    "{ .reg .b32 a, b; mov.b64 {a, b}, $4; "
    "shl.b32 $0, a, 16; and.b32 $1, a, 0xFFFF0000; shl.b32 $2, b, 16; and.b32 $3, b, 0xFFFF0000; }"
)
# As fp16. Adding 1 carries only out of a NaN, which so gets the top exponent bit.
_SCALE = (
    "{ .reg .b32 size, carry, sign; .reg .b16 bits; and.b32 size, $1, 0x7F; add.u32 carry, size, 1; "
    "lop3.b32 size, carry, 0x80, size, 0xEA; and.b32 sign, $1, 0x80; mad.lo.u32 size, sign, 2, size; "
    "shl.b32 size, size, 7; cvt.u16.u32 bits, size; "
)
_SCALE_TO_FP32 = tl.constexpr(_SCALE + "cvt.f32.f16 $0, bits; mul.f32 $0, $0, 0f47000000; }")
_SCALE_TO_PAIR = tl.constexpr(
    _SCALE + "mov.b32 size, {bits, bits}; mov.b32 sign, 0x78007800; mul.f16x2 $0, size, sign; }"
)


def _word_product(scaling):
    """The even codes and the odd ones each become four bytes, which are the upper bytes of their fp16 values."""
    steps = [
        "{ .reg .b32 evens, odds, signs, pair; .reg .b16 low, high; .reg .f32 sum, code; mov.b32 sum, $1;",
        "shl.b32 evens, $2, 1; and.b32 evens, evens, 0x0E0E0E0E; shl.b32 signs, $2, 4;",
        "lop3.b32 evens, signs, 0x80808080, evens, 0xEA;",
        "shr.u32 odds, $2, 3; and.b32 odds, odds, 0x0E0E0E0E; lop3.b32 odds, $2, 0x80808080, odds, 0xEA;",
    ]
    for codes, which, column in ("evens", 0x1404, 0), ("odds", 0x1404, 1), ("evens", 0x3424, 4), ("odds", 0x3424, 5):
        steps += [
            f"prmt.b32 pair, {codes}, 0, {which}; {scaling} mov.b32 {{low, high}}, pair;",
            f"cvt.f32.f16 code, low; fma.rn.f32 sum, code, ${4 + column}, sum;",
            f"cvt.f32.f16 code, high; fma.rn.f32 sum, code, ${6 + column}, sum;",
        ]
    return tl.constexpr(" ".join([*steps, "mov.b32 $0, sum; }"]))


_ADD_CODES = _word_product("")
_ADD_WEIGHTS = _word_product("mul.f16x2 pair, pair, $3;")


@triton.jit
def _add_word(total, words, scales, quads, live, IS_FP16: tl.constexpr):
    """Adds each word's eight codes times their columns."""
    WIDEN: tl.constexpr = _HALVES_TO_FP32 if IS_FP16 else _BF16_TO_FP32
    a, b, c, d = tl.inline_asm_elementwise(
        WIDEN, "=r,=r,=r,=r,l", [tl.load(quads, live, 0)], (tl.float32,) * 4, True, 1
    )
    quads += 1
    e, f, g, h = tl.inline_asm_elementwise(
        WIDEN, "=r,=r,=r,=r,l", [tl.load(quads, live, 0)], (tl.float32,) * 4, True, 1
    )
    operands = [total, words.to(tl.uint32), scales, a, b, c, d, e, f, g, h]
    ADD: tl.constexpr = _ADD_CODES if IS_FP16 else _ADD_WEIGHTS
    return tl.inline_asm_elementwise(ADD, "=r,r,r,r,r,r,r,r,r,r,r,r", operands, tl.float32, True, 1)


@triton.jit
def times_one_row(x, w_tile, scale_tile, K):
    """The sum over K for one aligned row of x, with weights over DECODED_UNIT.

    In fp16 a block's scale is applied to its sum. The least bf16 values would underflow in such a sum.
    """
    IS_FP16: tl.constexpr = x.dtype.element_ty == tl.float16
    DECODE: tl.constexpr = _SCALE_TO_FP32 if IS_FP16 else _SCALE_TO_PAIR
    BLOCKS: tl.constexpr = w_tile.shape[1]
    blocks = tl.arange(0, BLOCKS)[None, :]
    quads = x.to(tl.pointer_type(tl.uint64)) + blocks * 4
    sums = tl.zeros(w_tile.shape, tl.float32)
    for start in range(0, K // 16, BLOCKS):
        live = blocks < K // 16 - start
        codes = tl.load(w_tile + start, live, 0)
        scale_bytes = tl.load(scale_tile + start, live, 0).to(tl.int32)
        scales = tl.inline_asm_elementwise(DECODE, "=r,r", [scale_bytes], tl.float32, True, 1)
        total = _add_word(tl.zeros_like(sums) if IS_FP16 else sums, codes, scales, quads + start * 4, live, IS_FP16)
        total = _add_word(total, codes >> 32, scales, quads + start * 4 + 2, live, IS_FP16)
        sums = sums + total * scales if IS_FP16 else total
    return tl.sum(sums, 1)[None, :]
