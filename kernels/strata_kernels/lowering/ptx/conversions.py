"""`cvt` to and from the narrow floats of newer cards, written with integer and fp32 instructions.

Each lane goes through fp32, which holds every one of these types exactly, so it is rounded once. A lane is in `$s_x`.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from strata_kernels.faults.instructions import Instruction, rewrite_instructions
from strata_kernels.lowering.model import Lowering, Rewritten, Task

_SCRATCH = ".reg .b32 $s_x, $s_y, $s_z, $s_in, $s_out; .reg .b16 $s_half; .reg .pred $s_test, $s_nan;"
_FORM = re.compile(r"cvt\.(?:(rn|rna|rz|rp)\.)?((?:relu\.|satfinite\.)*)(\w+?)(x2)?\.(\w+?)(x2)?")
_MAGNITUDE = 0x7FFFFFFF
_EXPONENT = 0x7F800000


def _single(value: float) -> str:
    return f"0f{struct.pack('>f', value).hex().upper()}"


class _Type(NamedTuple):
    bits: int
    mantissa: int
    bias: int
    largest: float
    first_arch: int  # the first that converts it
    roundings: tuple[str, ...] = ("rn",)

    @property
    def dropped(self) -> int:
        """How many digits of an fp32 it lacks."""
        return 23 - self.mantissa

    @property
    def lane(self) -> int:
        return 8 if self.bits == 6 else self.bits


_TYPES = {
    "f32": _Type(32, 23, 127, 0.0, 0, ()),
    "tf32": _Type(32, 10, 127, (2 - 2.0**-10) * 2.0**127, 80, ("rn", "rna", "rz")),
    "f16": _Type(16, 10, 15, 65504.0, 0, ("rn", "rz")),
    "bf16": _Type(16, 7, 127, (2 - 2.0**-7) * 2.0**127, 80, ("rn", "rz")),
    "e4m3": _Type(8, 3, 7, 448.0, 89),
    "e5m2": _Type(8, 2, 15, 57344.0, 89),
    "e2m3": _Type(6, 3, 1, 7.5, 100),
    "e3m2": _Type(6, 2, 3, 28.0, 100),
    "e2m1": _Type(4, 1, 1, 6.0, 100),
    "ue8m0": _Type(8, 0, 127, 2.0**127, 100, ("rz", "rp")),
}
# Forms that came later than their types did. The first that matches counts.
_LATER_FORMS = {
    r".*\.bf16x2\.e[45]m\dx2|.*\.e[45]m\dx2\.bf16x2": 100,
    r"cvt\.r[nz]\..*tf32\.f32|.*\.bf16\.f16|.*\.f16\.bf16": 90,
    r".*\.(relu|satfinite)\..*|.*\.f16x2\.f32": 80,
}


def _widen(name: str) -> Iterator[str]:
    """From a code in the low bits."""
    kind = _TYPES[name]
    if name in ("f16", "e5m2"):
        yield f"shl.b32 $s_x, $s_x, {16 - kind.bits}; cvt.u16.u32 $s_half, $s_x; cvt.f32.f16 $s_x, $s_half;"
    elif name == "bf16":
        yield "shl.b32 $s_x, $s_x, 16;"
    elif name == "ue8m0":
        yield "setp.eq.u32 $s_test, $s_x, 255; shl.b32 $s_x, $s_x, 23; max.u32 $s_x, $s_x, 0x400000;"
        yield f"selp.b32 $s_x, {_MAGNITUDE}, $s_x, $s_test;"
    elif kind.bits < 16:
        # With its fields moved into an fp32's, a code is its value over a power of two, subnormals included.
        sign = 1 << kind.bits - 1
        yield f"and.b32 $s_y, $s_x, {sign - 1}; and.b32 $s_z, $s_x, {sign}; shl.b32 $s_z, $s_z, {32 - kind.bits};"
        yield f"shl.b32 $s_x, $s_y, {kind.dropped}; or.b32 $s_x, $s_x, $s_z;"
        yield f"mul.rn.f32 $s_x, $s_x, {_single(2.0 ** (127 - kind.bias))};"
        if name == "e4m3":
            yield f"setp.eq.u32 $s_test, $s_y, {sign - 1}; selp.b32 $s_x, {_MAGNITUDE}, $s_x, $s_test;"


def _narrow(name: str, rounding: str, saturates: bool) -> Iterator[str]:
    """To a code in the low bits."""
    kind = _TYPES[name]
    yield "setp.nan.f32 $s_nan, $s_x, $s_x;"
    if saturates:
        yield f"max.f32 $s_x, $s_x, {_single(-kind.largest)}; min.f32 $s_x, $s_x, {_single(kind.largest)};"
    nan: int | str = (1 << kind.bits - 1) - 1  # where a type has no NaN, that is its largest value
    if name == "f16":
        yield f"cvt.{rounding}.f16.f32 $s_half, $s_x; cvt.u32.u16 $s_x, $s_half;"
    elif name in ("bf16", "tf32"):
        yield from _rounded_digits(kind, rounding)
        if name == "tf32":
            # Rounding away from zero only cuts a NaN's last digits off, which may leave an infinity.
            yield f"and.b32 $s_z, {'$s_in' if rounding == 'rna' else _MAGNITUDE}, {-1 << kind.dropped};"
            if saturates and rounding == "rna":
                yield f"sub.u32 $s_z, $s_z, {1 << kind.dropped};"  # as Hopper does, to a NaN too
            nan = "$s_z"
    elif name == "ue8m0":
        nan = 255
        yield from _exponent(rounding)
    else:
        yield from _small_code(kind)
    yield f"selp.b32 $s_x, {nan}, $s_x, $s_nan;"


def _rounded_digits(kind: _Type, rounding: str) -> Iterator[str]:
    """For a type with fp32's exponent."""
    half = 1 << kind.dropped - 1
    if rounding == "rn":
        yield f"bfe.u32 $s_y, $s_x, {kind.dropped}, 1; add.u32 $s_x, $s_x, $s_y; add.u32 $s_x, $s_x, {half - 1};"
    elif rounding == "rna":
        yield f"add.u32 $s_x, $s_x, {half};"
    yield f"shr.u32 $s_x, $s_x, {kind.dropped}; shl.b32 $s_x, $s_x, {kind.dropped + kind.bits - 32};"


def _exponent(rounding: str) -> Iterator[str]:
    """The sign is ignored. A code of 0 means 2**-127, which is subnormal in fp32."""
    yield f"and.b32 $s_x, $s_x, {_MAGNITUDE};"
    if rounding == "rp":
        yield "setp.gt.u32 $s_test, $s_x, 0x400000; @$s_test add.u32 $s_x, $s_x, 0x7FFFFF;"
    yield "shr.u32 $s_x, $s_x, 23;"


def _small_code(kind: _Type) -> Iterator[str]:
    # Adding a power of two whose last place is the wanted step has the hardware round to that step.
    yield f"and.b32 $s_y, $s_x, {_MAGNITUDE}; and.b32 $s_z, $s_x, {_EXPONENT};"
    yield f"max.u32 $s_z, $s_z, {128 - kind.bias << 23}; add.u32 $s_z, $s_z, {kind.dropped << 23};"
    yield "add.rn.f32 $s_y, $s_y, $s_z; sub.rn.f32 $s_y, $s_y, $s_z;"
    yield f"mul.rn.f32 $s_y, $s_y, {_single(2.0 ** (kind.bias - 127))}; shr.u32 $s_y, $s_y, {kind.dropped};"
    yield f"shr.u32 $s_x, $s_x, 31; shl.b32 $s_x, $s_x, {kind.bits - 1}; or.b32 $s_x, $s_x, $s_y;"


def _first_arch(opcode: str, target: _Type, source: _Type) -> int:
    form = next((first for pattern, first in _LATER_FORMS.items() if re.fullmatch(pattern, opcode)), 0)
    return max(form, target.first_arch, source.first_arch)


def _moved(register: str, operand: str, bits: int, *, is_read: bool) -> str:
    """Between a register of ours and an operand, whose own may be wider than its type."""
    if bits == 32:
        return f"mov.b32 {register}, {operand};" if is_read else f"mov.b32 {operand}, {register};"
    return f"cvt.u32.u{bits} {register}, {operand};" if is_read else f"cvt.u{bits}.u32 {operand}, {register};"


def _in_software(instruction: Instruction, arch: int) -> str | None:
    """Any other form is left to ptxas, which refuses it if the arch lacks it."""
    opcode = ".".join(instruction.parts)
    if not (form := _FORM.fullmatch(opcode)):
        return None
    rounding, modifiers, to, to_pair, of, of_pair = form.groups("")
    if to == of or not {to, of} <= _TYPES.keys() or arch >= _first_arch(opcode, _TYPES[to], _TYPES[of]):
        return None
    target, source = _TYPES[to], _TYPES[of]
    saturates = "satfinite" in modifiers
    result, *operands = instruction.operands
    lanes = 2 if to_pair else 1
    is_known = (rounding or "rn") in target.roundings or to == "f32"
    is_bounded = saturates or target.bits >= 16 or to == "ue8m0"
    if not (is_known and is_bounded) or len(operands) * (2 if of_pair else 1) != lanes:
        return None

    steps = [_SCRATCH, "mov.b32 $s_out, 0;"]
    for lane in reversed(range(lanes)):  # the first operand goes to the upper half
        operand = operands[0 if of_pair else lanes - 1 - lane]
        steps.append(_moved("$s_in", operand, source.lane * (2 if of_pair else 1), is_read=True))
        steps.append(f"bfe.u32 $s_x, $s_in, {lane * source.lane if of_pair else 0}, {source.bits};")
        steps += _widen(of)
        if "relu" in modifiers:
            steps.append("setp.le.f32 $s_test, $s_x, 0f00000000; selp.b32 $s_x, 0, $s_x, $s_test;")
        if to != "f32":
            steps += _narrow(to, rounding or "rn", saturates)
        steps.append(f"shl.b32 $s_x, $s_x, {lane * target.lane}; or.b32 $s_out, $s_out, $s_x;")
    return instruction.guarded(*steps, _moved("$s_out", result, lanes * target.lane, is_read=False))


def _rewrite(ptx: str, task: Task) -> Rewritten | None:
    text = rewrite_instructions(ptx, lambda each: _in_software(each, task.arch) if each.parts[0] == "cvt" else None)
    return Rewritten(text) if text else None


NARROW_CONVERSIONS = Lowering(
    name="narrow-conversions",
    effect="Conversions of narrow floats that this arch lacks are done in software, with a newer card's results.",
    stage="ptx",
    concerns=r"inline_asm|extern_elementwise|bf16|fp4_to_fp",
    rewrite=_rewrite,
    lacks=frozenset({"fp4"}),
)
