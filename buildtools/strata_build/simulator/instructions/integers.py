"""Integer arithmetic."""

from strata_build.simulator.instructions.model import Modifiers, Rows, Semantics, each_lane, formula, require
from strata_build.simulator.instructions.types import INTEGERS, S32, SIGNED, TYPES, U32, Type

ROWS = Rows()
_PAIRS = ("s16x2", "u16x2")
_WORDS = ("s32", "u32")
_SIGNS = {"add": "+", "sub": "-", "addc": "+", "subc": "-", "mad": "+", "madc": "+"}
_VIDEO = {
    "vadd": "a + b",
    "vsub": "a - b",
    "vabsdiff": "most(a - b, b - a)",
    "vmin": "least(a, b)",
    "vmax": "most(a, b)",
    "vavrg": "(a + b + (a + b >= 0)) >> 1",
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def _saturated(kind: Type, exact: str) -> str:
    low, high = kind.limits
    return f"clamp<s64>({exact}, {low}, {high})"


def _product(kind: Type, part: str) -> str:
    whole = f"{kind.doubled}(a) * {kind.doubled}(b)"
    return {"lo": "a * b", "hi": f"({whole} >> {kind.bits})", "wide": whole}[part]


@ROWS.of("add", "sub")
def _sum(m: Modifiers) -> Semantics:
    kind = m.type(*INTEGERS, *_PAIRS)
    sign = _SIGNS[m.name]
    return formula(kind, [kind, kind], _saturated(kind, f"s64(a) {sign} b") if m.has("sat") else f"a {sign} b")


@ROWS.of("add", "sub", "addc", "subc", "mad", "madc")
def _with_carry(m: Modifiers) -> Semantics:
    kind = m.type(*_WORDS, "s64", "u64")
    keeps_carry = m.has("cc")
    require(keeps_carry or m.name.endswith("c"))
    is_product = m.name.startswith("mad")
    left = f"{kind.raw}({_product(kind, m.need('lo', 'hi'))})" if is_product else "x0"
    sign = _SIGNS[m.name]
    carry = "warp.carry[lane]" if m.name.endswith("c") else "0"
    statements = [
        f"auto a = {kind.read('x0')}, b = {kind.read('x1')};",
        f"u128 whole = u128({left}) {sign} {'x2' if is_product else 'x1'} {sign} {carry};",
        "y0 = whole;",
        f"if (mask >> lane & 1) warp.carry[lane] = whole >> {kind.bits} & 1;" if keeps_carry else "",
    ]
    return each_lane([kind], [kind] * (3 if is_product else 2), "\n".join(statements))


@ROWS.of("mul", "mad")
def _multiply(m: Modifiers) -> Semantics:
    kind = m.type(*INTEGERS)
    part = m.need("lo", "hi", "wide")
    require(part != "wide" or kind.bits < 64)
    result = TYPES[kind.doubled] if part == "wide" else kind
    product = _product(kind, part)
    if m.name == "mul":
        return formula(result, [kind, kind], product)
    saturates = kind == S32 and part == "hi" and m.has("sat")
    return formula(result, [kind, kind, result], _saturated(kind, f"{product} + c") if saturates else f"{product} + c")


@ROWS.of("mul24", "mad24")
def _multiply_24_bits(m: Modifiers) -> Semantics:
    kind = m.type(*_WORDS)
    product = f"(s64(a << 8 >> 8) * s64(b << 8 >> 8) >> {16 if m.need('lo', 'hi') == 'hi' else 0})"
    if m.name == "mul24":
        return formula(kind, [kind, kind], product)
    return formula(kind, [kind] * 3, _saturated(kind, f"{product} + c") if m.has("sat") else f"{product} + c")


@ROWS.of("div", "rem")
def _divide(m: Modifiers) -> Semantics:
    kind = m.type(*INTEGERS)
    return formula(kind, [kind, kind], "quotient(a, b)" if m.name == "div" else "remainder(a, b)")


@ROWS.of("sad")
def _sum_of_difference(m: Modifiers) -> Semantics:
    kind = m.type(*INTEGERS)
    return formula(kind, [kind] * 3, "c + (a < b ? b - a : a - b)")


@ROWS.of("abs", "neg")
def _sign(m: Modifiers) -> Semantics:
    kind = m.type(*SIGNED)
    return formula(kind, [kind], "-a" if m.name == "neg" else "a < 0 ? -a : a")


@ROWS.of("min", "max")
def _extreme(m: Modifiers) -> Semantics:
    kind = m.type(*INTEGERS, *_PAIRS)
    chosen = "least(a, b)" if m.name == "min" else "most(a, b)"
    return formula(kind, [kind, kind], f"relu({chosen})" if m.has("relu") else chosen)


def _field(kind: Type, source: str, bits: int, index: int) -> str:
    """One byte or half of a word, with the word's signedness."""
    return f"{kind.element[0]}{bits}({source} >> {bits * index})"


@ROWS.of("dp4a", "dp2a")
def _dot_product(m: Modifiers) -> Semantics:
    left = m.type(*_WORDS)
    right = m.type(*_WORDS)
    count = 4 if m.name == "dp4a" else 2
    first = 2 if count == 2 and m.need("lo", "hi") == "hi" else 0
    products = [f"{_field(left, 'a', 32 // count, i)} * {_field(right, 'b', 8, first + i)}" for i in range(count)]
    return formula(U32, [U32] * 3, " + ".join(["c", *products]))


def _selected(kind: Type, source: str, selector: str) -> str:
    require(selector in ("", "b0", "b1", "b2", "b3", "h0", "h1"))
    return _field(kind, source, 8 if selector[0] == "b" else 16, int(selector[1])) if selector else kind.read(source)


@ROWS.of("vmad", "vadd", "vsub", "vabsdiff", "vmin", "vmax")
def _video(m: Modifiers) -> Semantics:
    result, left, right = (m.type(*_WORDS) for _ in range(3))
    selectors = m.selectors or ("",) * 4
    m.uses_selectors = not selectors[0] and not any(selectors[3:])
    values = f"s64 a = {_selected(left, 'x0', selectors[1])}, b = {_selected(right, 'x1', selectors[2])};"
    if m.name == "vmad":
        return each_lane([U32], [U32] * 3, f"{values} y0 = a * b + x2;")
    value = _saturated(result, _VIDEO[m.name]) if m.has("sat") else _VIDEO[m.name]
    adds = m.has("add")
    return each_lane([U32], [U32] * (2 + adds), f"{values} y0 = ({value}){' + x2' if adds else ''};")


@ROWS.of(*(f"{name}{count}" for name in (*_VIDEO, "vset") for count in (2, 4)))
def _packed_video(m: Modifiers) -> Semantics:
    count = int(m.name[-1])
    bits = 32 // count
    result = U32 if m.name.startswith("vset") else m.type(*_WORDS)
    left = m.type(*_WORDS)
    right = m.type(*_WORDS)
    value = _VIDEO.get(m.name[:-1]) or f"a {_RELATIONS[m.need(*_RELATIONS)]} b"
    if m.has("sat"):
        value = _saturated(TYPES[f"{result.element[0]}{bits}"], value)
    adds = m.has("add")
    parts = [
        f"{{ s32 a = {_field(left, 'x0', bits, i)}, b = {_field(right, 'x1', bits, i)};"
        + (f"y0 += {value}; }}" if adds else f"y0 |= u32(u{bits}({value})) << {bits * i}; }}")
        for i in range(count)
    ]
    return each_lane([U32], [U32] * 3, "\n".join(["y0 = x2;" if adds else "", *parts]))
