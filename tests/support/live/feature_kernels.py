"""Kernels that use what only newer cards have."""

import triton
import triton.language as tl

# Each instruction's result and operands are moved to and from 32-bit registers.
FP8 = [
    f"cvt.rn.satfinite{relu}.{to}x2.{of}"
    for to in ("e4m3", "e5m2")
    for of in ("f32", "f16x2")
    for relu in ("", ".relu")
]
FP8 += [f"cvt.rn{relu}.f16x2.{of}x2" for of in ("e4m3", "e5m2") for relu in ("", ".relu")]
HALVES = [
    f"cvt.{rounding}{more}.{to}.f32"
    for to in ("f16", "f16x2", "bf16", "bf16x2")
    for rounding, more in (("rn", ""), ("rz", ""), ("rn", ".relu"), ("rn", ".satfinite"), ("rz", ".relu.satfinite"))
]
HALVES += [
    "cvt.f32.bf16",
    "cvt.rn.bf16.f16",
    "cvt.rn.f16.bf16",
    "cvt.rna.tf32.f32",
    "cvt.rn.tf32.f32",
    "cvt.rz.tf32.f32",
]
BLACKWELLS = [f"cvt.rn.satfinite{relu}.{to}x2.f32" for to in ("e2m1", "e2m3", "e3m2") for relu in ("", ".relu")]
BLACKWELLS += [f"cvt.rn.f16x2.{of}x2" for of in ("e2m1", "e2m3", "e3m2")]
BLACKWELLS += [
    "cvt.rz.satfinite.ue8m0x2.f32",
    "cvt.rp.satfinite.ue8m0x2.f32",
    "cvt.rp.ue8m0x2.f32",
    "cvt.rn.bf16x2.ue8m0x2",
]
_BITS = {"e2m1x2": 8, "f32": 32, "tf32": 32, "f16x2": 32, "bf16x2": 32}


def assembly_for(opcode):
    *_, to, of = opcode.split(".")
    wide, narrow = _BITS.get(to, 16), _BITS.get(of, 16)
    operands = "first, second" if to.endswith("x2") and of == "f32" else "first"
    reads = "mov.b32 first, $1; mov.b32 second, $2;" if narrow == 32 else f"cvt.u{narrow}.u32 first, $1;"
    write = "mov.b32 $0, result;" if wide == 32 else f"cvt.u32.u{wide} $0, result;"
    return f"{{ .reg .b{narrow} first, second; .reg .b{wide} result; {reads} {opcode} result, {operands}; {write} }}"


@triton.jit
def convert(first, second, out, n, CODES: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    operands = [tl.load(first + at), tl.load(second + at)]
    for row in tl.static_range(len(CODES)):
        tl.store(out + row * n + at, tl.inline_asm_elementwise(CODES[row], "=r,r,r", operands, tl.int32, True, 1))


@triton.jit
def half_by_fp4(a, w, scales, out):
    side = tl.arange(0, 64)
    left = tl.load(a + side[:, None] * 64 + side[None, :])
    right = tl.load(w + tl.arange(0, 32)[:, None] * 64 + side[None, :])
    scale = tl.load(scales + side[:, None] * 2 + tl.arange(0, 2)[None, :])
    tl.store(out + side[:, None] * 64 + side[None, :], tl.dot_scaled(left, None, "fp16", right, scale, "e2m1"))


@triton.jit
def move_rows(x, rows, table, count, SCATTERS: tl.constexpr):
    descriptor = tl.make_tensor_descriptor(table, [count, 64], [64, 1], [1, 64])
    at = x + tl.arange(0, 32)[:, None] * 64 + tl.arange(0, 64)[None, :]
    chosen = tl.load(rows + tl.arange(0, 32))
    if SCATTERS:
        descriptor.scatter(tl.load(at), chosen, 0)
    else:
        tl.store(at, descriptor.gather(chosen, 0))


@triton.jit
def stored_transposed(a, b, out):
    side, depth = tl.arange(0, 128), tl.arange(0, 16)
    left = tl.load(a + side[:, None] * 16 + depth[None, :])
    right = tl.load(b + depth[:, None] * 128 + side[None, :])
    tl.store(out + side[:, None] + side[None, :] * 128, tl.dot(left, right))


@triton.jit
def double_after_waiting(x):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.extra.cuda.gdc_launch_dependents()
    tl.extra.cuda.gdc_wait()
    tl.store(x + at, 2 * tl.load(x + at))


@triton.jit
def product_at_claimed_places(a, b, out, claims, depth):
    """The pipeliner of Triton 3.6 and 3.7 aborts on the atomic."""
    side = tl.arange(0, 64)
    tile = side[:, None] * 64 + side[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(depth):
        place = tl.atomic_cas(claims, step, step + 1)
        total = tl.dot(tl.load(a + place * 4096 + tile), tl.load(b + step * 4096 + tile), total)
    tl.store(out + tile, total)
