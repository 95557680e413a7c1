"""Logic, shifts, bit fields and moves."""

from strata_build.simulator.instructions.model import Modifiers, Rows, Semantics, each_lane, formula, require
from strata_build.simulator.instructions.types import BITS, INTEGERS, PRED, TYPES, U32

ROWS = Rows()
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_WORDS = ("s32", "u32", "s64", "u64")
_MOVED = (*BITS, *INTEGERS, "f32", "f64")
# For each value of the selector's last two bits, the selectors of the generic form.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@ROWS.of("mov")
def _move(m: Modifiers) -> Semantics:
    kind = m.type(*_MOVED, "pred")
    whole = kind if kind == PRED else kind.as_bits()
    count = max(m.widths)
    if count == 1:
        return formula(whole, [whole], "a")
    require(min(m.widths) == 1 and f"b{kind.bits // count}" in TYPES)
    part = TYPES[f"b{kind.bits // count}"]
    if m.widths[0] == 1:
        joined = " | ".join(f"{whole.raw}({part.read(f'x{i}')}) << {i * part.bits}" for i in range(count))
        return each_lane([whole], [part] * count, f"y0 = {joined};")
    parts = (f"y{i} = {part.read(f'x0 >> {i * part.bits}')};" for i in range(count))
    return each_lane([part] * count, [whole], " ".join(parts))


@ROWS.of("selp")
def _select(m: Modifiers) -> Semantics:
    kind = m.type(*_MOVED).as_bits()
    return formula(kind, [kind, kind, PRED], "c ? a : b")


@ROWS.of("slct")
def _select_by_sign(m: Modifiers) -> Semantics:
    kind = m.type(*_MOVED).as_bits()
    return formula(kind, [kind, kind, m.type("s32", "f32")], "c >= 0 ? a : b", flushes=m.has("ftz"))


@ROWS.of(*_LOGIC)
def _logic(m: Modifiers) -> Semantics:
    kind = m.type(*BITS, "pred")
    return formula(kind, [kind, kind], f"a {_LOGIC[m.name]} b")


@ROWS.of("not", "cnot")
def _negate(m: Modifiers) -> Semantics:
    kind = m.type(*BITS, "pred")
    return formula(kind, [kind], "!a" if kind == PRED or m.name == "cnot" else "~a")


@ROWS.of("lop3")
def _table_logic(m: Modifiers) -> Semantics:
    return formula(m.type("b32"), [U32] * 4, "look_up_bits(a, b, c, e)")


@ROWS.of("shl", "shr")
def _shift(m: Modifiers) -> Semantics:
    kind = m.type(*BITS, *INTEGERS)
    shifted = f"a {'<<' if m.name == 'shl' else '>>'} least(b, {kind.bits - 1}u)"
    fills = kind.is_signed and m.name == "shr"
    return formula(kind, [kind, U32], shifted if fills else f"b < {kind.bits} ? {shifted} : 0")


@ROWS.of("shf")
def _funnel_shift(m: Modifiers) -> Semantics:
    count = "least(c, 32u)" if m.need("clamp", "wrap") == "clamp" else "(c & 31)"
    shift = f"<< {count} >> 32" if m.need("l", "r") == "l" else f">> {count}"
    return formula(m.type("b32"), [U32] * 3, f"(u64(b) << 32 | a) {shift}")


@ROWS.of("prmt")
def _permute(m: Modifiers) -> Semantics:
    mode = m.take(*_PERMUTATIONS)
    selectors = f"{_PERMUTATIONS[mode]}ull >> 16 * (c & 3)" if mode else "c"
    return formula(m.type("b32"), [U32] * 3, f"permute(a, b, {selectors})")


@ROWS.of("popc", "clz")
def _count(m: Modifiers) -> Semantics:
    kind = m.type("b32", "b64")
    return formula(U32, [kind], "__builtin_popcountll(a)" if m.name == "popc" else f"{kind.bits - 1} - highest_bit(a)")


@ROWS.of("bfind")
def _find(m: Modifiers) -> Semantics:
    kind = m.type(*_WORDS)
    place = "highest_bit(a < 0 ? ~a : a)"
    return formula(U32, [kind], f"{place} < 0 ? -1 : {kind.bits - 1} - {place}" if m.has("shiftamt") else place)


@ROWS.of("brev")
def _reverse(m: Modifiers) -> Semantics:
    kind = m.type("b32", "b64")
    return formula(kind, [kind], "reverse_bits(a)")


@ROWS.of("bfe")
def _extract(m: Modifiers) -> Semantics:
    kind = m.type(*_WORDS)
    return formula(kind, [kind, U32, U32], f"extract_field<{kind.raw}>(a, b & 0xff, c & 0xff, {int(kind.is_signed)})")


@ROWS.of("bfi")
def _insert(m: Modifiers) -> Semantics:
    kind = m.type("b32", "b64")
    return formula(kind, [kind, kind, U32, U32], "insert_field(a, b, c & 0xff, e & 0xff)")


@ROWS.of("szext")
def _extend(m: Modifiers) -> Semantics:
    kind = m.type("s32", "u32")
    length = "least(b, 32u)" if m.need("clamp", "wrap") == "clamp" else "b & 31"
    return formula(kind, [kind, U32], f"extract_field<u32>(a, 0, {length}, {int(kind.is_signed)})")


@ROWS.of("bmsk")
def _bit_mask(m: Modifiers) -> Semantics:
    field = "a, b" if m.need("clamp", "wrap") == "clamp" else "a & 31, b & 31"
    return formula(m.type("b32"), [U32, U32], f"insert_field(~0u, 0u, {field})")
