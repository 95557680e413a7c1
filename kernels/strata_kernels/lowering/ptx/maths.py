"""Arithmetic instructions of newer cards, which kernels reach through inline assembly, written with older ones."""

import functools

from strata_kernels.faults.instructions import Instruction, rewrite_instructions
from strata_kernels.lowering.model import Lowering, Rewritten, Task

_APPROXIMATE_BOUND = 2.0**-9  # the instructions themselves are right to about eleven digits
_SCRATCH = ".reg .b32 $s_x, $s_y, $s_z; .reg .b16 $s_low, $s_high; .reg .pred $s_test;"
# Each of these turns $s_x into its result, in fp32. Near zero the formula would cancel, so x - x**3 / 3 is used.
_TANH = (
    "mul.f32 $s_y, $s_x, 0f4038AA3B; ex2.approx.f32 $s_y, $s_y; add.f32 $s_y, $s_y, 0f3F800000; "
    "rcp.approx.f32 $s_y, $s_y; fma.rn.f32 $s_y, $s_y, 0fC0000000, 0f3F800000; "
    "abs.f32 $s_z, $s_x; setp.lt.f32 $s_test, $s_z, 0f3D800000; mul.f32 $s_z, $s_x, $s_x; "
    "fma.rn.f32 $s_z, $s_z, 0fBEAAAAAB, 0f3F800000; mul.f32 $s_z, $s_z, $s_x; selp.b32 $s_x, $s_z, $s_y, $s_test;"
)
_EX2 = "ex2.approx.f32 $s_x, $s_x;"


def _in_each_half(steps: str) -> str:
    return " ".join(f"cvt.f32.f16 $s_x, {half}; {steps} cvt.rn.f16.f32 {half}, $s_x;" for half in ("$s_low", "$s_high"))


def _for_each_width(name: str, steps: str) -> dict[str, tuple[int, str]]:
    return {
        f"{name}.f16": (75, f"cvt.f32.f16 $s_x, <1>; {steps} cvt.rn.f16.f32 <0>, $s_x;"),
        f"{name}.f16x2": (75, f"mov.b32 {_PAIR}, <1>; {_in_each_half(steps)} mov.b32 <0>, {_PAIR};"),
    }


def _keeping_nan(name: str) -> str:
    return f"setp.nan.f32 $s_test, <1>, <2>; {name}.f32 $s_x, <1>, <2>; selp.b32 <0>, 0x7FFFFFFF, $s_x, $s_test;"


def _byte_products(left: str, right: str) -> str:
    terms = (
        f"bfe.{left} $s_x, <1>, {at}, 8; bfe.{right} $s_y, <2>, {at}, 8; mad.lo.s32 $s_z, $s_x, $s_y, $s_z;"
        for at in range(0, 32, 8)
    )
    return f"mov.b32 $s_z, <3>; {' '.join(terms)} mov.b32 <0>, $s_z;"


_PAIR = "{$s_low, $s_high}"
# The first arch with each instruction, and what stands in for it. <0> is its first operand.
_STAND_INS = {
    "tanh.approx.f32": (75, f"mov.b32 $s_x, <1>; {_TANH} mov.b32 <0>, $s_x;"),
    **_for_each_width("tanh.approx", _TANH),
    **_for_each_width("ex2.approx", _EX2),
    **{f"{name}.NaN.f32": (80, _keeping_nan(name)) for name in ("min", "max")},
    **{
        f"dp4a.{left}.{right}": (61, _byte_products(left, right)) for left in ("s32", "u32") for right in ("s32", "u32")
    },
    "nanosleep.u32": (70, ""),  # it may sleep for no time at all
}


def _older(arch: int, used: set[str], instruction: Instruction) -> str | None:
    first, text = _STAND_INS.get(name := ".".join(instruction.parts), (0, ""))
    if arch >= first:
        return None
    used.add(name)
    for index, operand in enumerate(instruction.operands):
        text = text.replace(f"<{index}>", operand)
    return instruction.guarded(_SCRATCH, text)


def _rewrite(ptx: str, task: Task) -> Rewritten | None:
    used: set[str] = set()
    text = rewrite_instructions(ptx, functools.partial(_older, task.arch, used))
    bound = _APPROXIMATE_BOUND if any("approx" in name for name in used) else 0.0
    return Rewritten(text, bound) if text else None


NEWER_MATHS = Lowering(
    name="newer-maths",
    effect="Instructions of newer cards are written with older ones. An approximate one may differ a little.",
    stage="ptx",
    concerns=r"inline_asm|extern_elementwise|bf16",
    rewrite=_rewrite,
    lacks=frozenset({"bf16"}),
)
