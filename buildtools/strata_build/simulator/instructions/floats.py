"""Floating-point arithmetic. An approximate instruction gives the true value, rounded, which is within its bound."""

from strata_build.simulator.instructions.model import Modifiers, Rows, Semantics, formula, require, rounded
from strata_build.simulator.instructions.types import F32, FLOATS, HALVES, PRED, TYPES, Type

ROWS = Rows()
ROUNDINGS = ("rn", "rz", "rm", "rp")
_SIGNS = {"add": "+", "sub": "-", "mul": "*"}
_APPROXIMATED = {
    "ex2": "__builtin_exp2f(a)",
    "lg2": "__builtin_log2f(a)",
    "sin": "__builtin_sinf(a)",
    "cos": "__builtin_cosf(a)",
    "tanh": "__builtin_tanh(a)",
    "rsqrt": "1 / __builtin_sqrt(a)",
}
_CLASSES = {
    "finite": "__builtin_isfinite(a)",
    "infinite": "__builtin_isinf(a)",
    "number": "a == a",
    "notanumber": "a != a",
    "normal": "__builtin_isnormal(a) || a == 0",
    "subnormal": "__builtin_isfinite(a) && !__builtin_isnormal(a) && a != 0",
}


def _built_in(name: str, kind: Type) -> str:
    return f"__builtin_{name}{'' if kind.bits == 64 else 'f'}"


@ROWS.of("add", "sub", "mul", "fma", "mad")
def _arithmetic(m: Modifiers) -> Semantics:
    """A product and a sum with no rounding named may be fused by ptxas. Here they never are."""
    kind = m.type(*FLOATS, "f32x2")
    factor = TYPES[m.take("f16", "bf16") or "f32"] if kind == F32 else kind
    mode = m.take(*ROUNDINGS)
    require(kind.bits > 16 or mode in ("", "rn"))
    if m.name in _SIGNS:
        # fp32 has over twice the digits of a 16-bit format, so rounding twice changes nothing.
        sources = [factor, kind]
        value = f"a {_SIGNS[m.name]} b"
        doubled = "2 * a * b" if m.name == "mul" else f"2 * ({value})"
    else:
        require(mode)
        sources = [factor, factor, kind]
        function = "short_fma" if kind.bits == 16 else _built_in("fma", kind)
        value = f"{function}(a, b, c)"
        doubled = f"{function}(2 * a, b, 2 * c)"
    flushes = m.has("ftz")
    if flushes:
        value = kind.zero_if_tiny(value, doubled)
    if limit := m.take("sat", "relu"):
        value = f"{'saturate' if limit == 'sat' else 'relu'}({value})"
    return rounded(mode, formula(kind, sources, value, flushes=flushes))


@ROWS.of("div")
def _divide(m: Modifiers) -> Semantics:
    kind = m.type("f32", "f64")
    mode = m.need(*ROUNDINGS, "full", "approx")
    # The quick form multiplies by a reciprocal, which is flushed to zero for the largest divisors.
    value = "__builtin_fabsf(b) > 0x1p126f ? a * __builtin_copysignf(0, b) : a / b" if mode == "approx" else "a / b"
    flushes = m.has("ftz")
    if flushes:
        value = kind.zero_if_tiny(value, "2 * a / b")
    return rounded(mode if mode in ROUNDINGS else "", formula(kind, [kind, kind], value, flushes=flushes))


@ROWS.of("rcp", "rsqrt")
def _coarse_double(m: Modifiers) -> Semantics:
    """These read and write the upper half of a double alone."""
    m.need("approx")
    m.need("ftz")
    kind = m.type("f64")
    upper = "from_f64(to_f64({}) >> 32 << 32)".format
    value = f"1 / {'' if m.name == 'rcp' else '__builtin_sqrt'}({upper('a')})"
    is_nan = f"{upper('a')} != {upper('a')}"
    return formula(kind, [kind], f"{is_nan} ? from_f64(0x7fffffffull << 32) : {upper(value)}", flushes=True)


@ROWS.of("rcp", "sqrt")
def _reciprocal_or_root(m: Modifiers) -> Semantics:
    kind = m.type("f32", "f64")
    mode = m.need(*ROUNDINGS, "approx")
    value = "1 / a" if m.name == "rcp" else f"{_built_in('sqrt', kind)}(a)"
    return rounded(mode if mode in ROUNDINGS else "", formula(kind, [kind], value, flushes=m.has("ftz")))


@ROWS.of(*_APPROXIMATED)
def _approximate(m: Modifiers) -> Semantics:
    m.need("approx")
    kind = m.type("f32", *{"ex2": HALVES, "tanh": HALVES, "rsqrt": ("f64",)}.get(m.name, ()))
    return formula(kind, [kind], _APPROXIMATED[m.name], flushes=m.has("ftz"))


@ROWS.of("abs", "neg")
def _sign(m: Modifiers) -> Semantics:
    kind = m.type(*FLOATS)
    value = "-a" if m.name == "neg" else f"{_built_in('fabs', kind)}(a)"
    return formula(kind, [kind], value, flushes=m.has("ftz"))


@ROWS.of("copysign")
def _copy_sign(m: Modifiers) -> Semantics:
    kind = m.type("f32", "f64").as_bits()
    return formula(kind, [kind, kind], f"(a >> {kind.bits - 1} << {kind.bits - 1}) | (b << 1 >> 1)")


@ROWS.of("min", "max")
def _extreme(m: Modifiers) -> Semantics:
    kind = m.type(*FLOATS)
    names = "abc"[: len(m.widths) - 1]
    values = [f"__builtin_fabsf({name})" for name in names] if m.has("abs") else list(names)
    value = values[0]
    for other in values[1:]:
        value = f"{m.name}imum({value}, {other})"
    if m.has("xorsign"):
        value = f"(__builtin_signbit(a) != __builtin_signbit(b) ? -{value} : {value})"
    if m.has("NaN"):
        value = f'{" || ".join(f"{name} != {name}" for name in names)} ? __builtin_nanf("") : {value}'
    return formula(kind, [kind] * len(names), value, flushes=m.has("ftz"))


@ROWS.of("testp")
def _classify(m: Modifiers) -> Semantics:
    return formula(PRED, [m.type("f32", "f64")], _CLASSES[m.need(*_CLASSES)])
