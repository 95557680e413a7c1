"""`cvt`, between all types."""

from strata_build.simulator.instructions.floats import ROUNDINGS
from strata_build.simulator.instructions.model import Modifiers, Rows, Semantics, each_lane, formula, require
from strata_build.simulator.instructions.types import BYTES, F32, FLOATS, INTEGERS, MINIFLOATS, S32, U32, Type

ROWS = Rows()
_INTEGERS = (*INTEGERS, *BYTES)
_SCALARS = ("f16", "bf16", "f32", "f64")
_PAIRS = tuple(f"{name}x2" for name in (*MINIFLOATS, "ue8m0"))
_TO_WHOLE = tuple(f"{mode}i" for mode in ROUNDINGS)


def _types(m: Modifiers, results: tuple[str, ...], sources: tuple[str, ...]) -> tuple[Type, Type]:
    """The result's type is named first."""
    named = [each for each in m.left if each in (*_INTEGERS, *FLOATS, *_PAIRS, "tf32")]
    require(len(named) == 2 and named[0] in results and named[1] in sources)
    return m.type(named[0]), m.type(named[1])


@ROWS.of("cvt")
def _between_integers(m: Modifiers) -> Semantics:
    result, source = _types(m, _INTEGERS, _INTEGERS)
    low, high = result.limits
    return formula(result, [source], f"clamp<s128>(a, {low}, {high})" if m.has("sat") else "a")


@ROWS.of("cvt")
def _float_to_integer(m: Modifiers) -> Semantics:
    result, source = _types(m, _INTEGERS, _SCALARS)
    m.take("sat")  # it always does
    low, high = result.limits
    of_nan = f"{result.integer}(1ull << {result.bits - 1})" if 64 in (result.bits, source.bits) else "0"
    value = f"to_integer<{result.integer}>(to_whole(a, {m.need(*_TO_WHOLE)[:2]}), {low}, {high}, {of_nan})"
    return formula(result, [source], value, flushes=m.has("ftz") and source == F32)


@ROWS.of("cvt")
def _to_float(m: Modifiers) -> Semantics:
    result, source = _types(m, (*FLOATS, *_PAIRS, "tf32"), (*_INTEGERS, *FLOATS, *_PAIRS))
    flushes = m.has("ftz")  # which concerns fp32 alone
    whole = m.take(*_TO_WHOLE)
    mode = m.take(*ROUNDINGS, "rna") or "rn"
    limit = m.take("sat", "relu")
    saturates = m.has("satfinite")
    require(saturates or result.element not in MINIFLOATS)
    from_two = result.parts > source.parts  # the first goes to the upper half
    statements = []
    for part in range(result.parts):
        raw = f"x{1 - part}" if from_two else f"x0 >> {part * source.bits}"
        value = source.read(raw, flushes=flushes and source == F32)
        if whole:
            value = f"to_whole({value}, {whole[:2]})"
        if limit:
            value = f"{'saturate' if limit == 'sat' else 'relu'}({value})"
        bits = _encoded(result, source, value, mode, saturates=saturates)
        bits = result.flush(bits) if flushes and result == F32 else bits
        statements.append(f"y0 |= {result.raw}({bits}) << {part * result.bits};")
    return each_lane([result], [source] * (2 if from_two else 1), "\n".join(statements))


def _encoded(result: Type, source: Type, value: str, mode: str, *, saturates: bool) -> str:
    if result.element == "ue8m0":
        require(mode in ("rz", "rp"))
        return f"to_ue8m0({value}, {mode}, {int(saturates)})"
    if result.element == "f64":
        return result.write(value if source.is_float or source.bits < 64 else f"integer_to_f64({value}, {mode})")
    fits_float = source.bits <= (32 if source.is_float or result == F32 else 16)
    if result.element in _SCALARS and mode == "rn" and fits_float and not saturates:
        return result.write(value)
    exact = value if source.is_float or source.bits < 64 else f"integer_to_odd({value})"
    code = f"narrow({exact}, {result.element.upper()}, {mode}, {int(saturates)})"
    if result.element != "tf32":
        return code
    # As Hopper does, rounding away from zero only cuts a NaN's last digits off, which may leave an infinity.
    # `.satfinite` then takes one step down.
    return (
        f"({value} != {value} ? (x0 >> 13) - {int(saturates)} << 13 : {code} << 13)"
        if mode == "rna"
        else f"({code} << 13)"
    )


@ROWS.of("cvt")
def _pack(m: Modifiers) -> Semantics:
    m.need("pack")
    m.need("sat")
    kind = m.type("u16", "s16", *BYTES, "u4", "s4")
    m.need("s32")
    low, high = (-(2 ** (kind.bits - 1)), 2 ** (kind.bits - 1) - 1) if kind.is_signed else (0, 2**kind.bits - 1)
    first, second = (f"u32(clamp({name}, {low}, {high}) & {2**kind.bits - 1})" for name in "ab")
    pair = f"{first} << {kind.bits} | {second}"
    if m.has("b32"):
        return formula(U32, [S32, S32, U32], f"u64(c) << {2 * kind.bits} | {pair}")
    return formula(U32, [S32, S32], pair)
