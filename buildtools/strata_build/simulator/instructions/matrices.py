"""Tensor cores. The manual leaves the order and the rounding of their sums open: here each step rounds to nearest."""

import re

from strata_build.simulator.instructions.memory import space_of
from strata_build.simulator.instructions.model import Flow, Modifiers, Rows, Semantics, require
from strata_build.simulator.instructions.types import BYTES, F32, MINIFLOATS, S32, TYPES, U32, U64, Type

ROWS = Rows()
_SUMS = ("f16", "f32", "f64", "s32")
_FACTORS = ("f16", "bf16", "tf32", "f64", *MINIFLOATS, *BYTES, "s4", "u4")
_SCALES_BY_DEFAULT = {"kind::mxf8f6f4": 1, "kind::mxf4": 2, "kind::mxf4nvf4": 0}


def take_aligned(m: Modifiers) -> None:
    m.need("sync")
    m.need("aligned")


def _types(m: Modifiers) -> tuple[Type, Type, Type, Type]:
    """Those of the result, the factors and the addend."""
    return m.type(*_SUMS), m.type(*_FACTORS), m.type(*_FACTORS), m.type(*_SUMS)


def registers_for(kind: Type, elements: int) -> list[Type]:
    register = U64 if kind.bits == 64 else U32
    return [register] * (elements * kind.bits // register.bits)


def unpack(name: str, total: str, kind: Type, elements: int, first: int, shift: int = 0) -> str:
    read = f"[](auto raw) {{ return {kind.read(f'raw >> {shift}')}; }}"
    return f"Fragment<{total}, {elements}> {name};\n{name}.unpack<{kind.raw}, {kind.bits}>(warp, op, {first}, {read});"


def pack(kind: Type) -> str:
    return f"sums.pack<{kind.raw}, {kind.bits}>(warp, op, [](auto sum) {{ return {kind.write('sum')}; }});"


@ROWS.of("mma")
def _product_in_quads(m: Modifiers) -> Semantics:
    take_aligned(m)
    m.need("m8n8k4")
    by_rows = [m.need("row", "col") == "row" for _ in range(2)]
    result, left, right, addend = _types(m)
    require(left.element == right.element == "f16")
    results = registers_for(result, 8)
    first = len(results)
    flags = ", ".join(str(int(each)) for each in (*by_rows, addend == F32, result == F32))
    lines = [
        "require_whole_warp(warp, op, mask);",
        unpack("a", "float", left, 4, first),
        unpack("b", "float", right, 4, first + 2),
        unpack("sums", "float", addend, 8, first + 4),
        f"multiply_in_quads<{flags}>(a, b, sums);",
        pack(result),
    ]
    return Semantics("\n".join(lines), results, [U32] * 4 + registers_for(addend, 8), Flow.WHOLE_WARP)


@ROWS.of("mma")
def _product(m: Modifiers) -> Semantics:
    take_aligned(m)
    shape = m.need(*(each for each in m.left if re.fullmatch(r"m(8|16)n8k(4|8|16|32|64)", each)))
    rows, _, depth = map(int, re.findall(r"\d+", shape))
    require([m.take("row", "col") for _ in range(2)] == ["row", "col"])
    result, left, right, addend = _types(m)
    m.take("rn")
    family = m.take("kind::f8f6f4", *_SCALES_BY_DEFAULT)
    is_scaled = family in _SCALES_BY_DEFAULT and m.has("block_scale")
    total = "s32" if result == S32 else "double" if is_scaled or result.bits == 64 else "float"

    # Beside wider formats, an fp4 value takes a byte, and sits in bits 2 to 5 of it.
    shifts = [2 if family.endswith("f8f6f4") and kind.bits == 4 else 0 for kind in (left, right)]
    left, right = (kind._replace(bits=8) if shift else kind for kind, shift in zip((left, right), shifts, strict=True))
    require(left.bits == right.bits)
    counts = rows * depth // 32, depth // 4, rows // 4
    results = registers_for(result, counts[2])
    of_left, of_right, of_addend = map(registers_for, (left, right, addend), counts)
    require(of_right and m.widths[:4] == tuple(map(len, (results, of_left, of_right, of_addend))))
    after = [sum(m.widths[: 1 + i]) for i in range(4)]
    packed = max(1, 32 // left.bits)
    lines = [
        "require_whole_warp(warp, op, mask);",
        unpack("a", total, left, counts[0], after[0], shifts[0]),
        unpack("b", total, right, counts[1], after[1], shifts[1]),
        unpack("sums", total, addend, counts[2], after[2]),
    ]
    if is_scaled:
        lines += _scaling(m, f"{depth}, {packed}", _SCALES_BY_DEFAULT[family], after[3])
    multiply = f"multiply<{rows}, {depth}, {packed}>(a, b, {{}});".format
    if result == S32 and m.has("satfinite"):
        exact = f"clamp<s64>(s64(sums.of[i][lane]) + products.of[i][lane], {', '.join(S32.limits)})"
        lines += ["decltype(sums) products{};", multiply("products")]
        lines += [f"for (int i = 0; i < {counts[2]}; i++) EACH_LANE sums.of[i][lane] = {exact};"]
    else:
        lines.append(multiply("sums"))
    sources = [*of_left, *of_right, *of_addend, *[U32] * (6 if is_scaled else 0)]
    return Semantics("\n".join([*lines, pack(result)]), results, sources, Flow.WHOLE_WARP)


def _scaling(m: Modifiers, layout: str, by_default: int, first: int) -> list[str]:
    named = m.take("scale_vec::1X", "scale_vec::2X", "scale_vec::4X")
    count = int(named[-2]) if named else by_default
    require(count)
    read = f"[](u32 raw) {{ return {m.type('ue8m0', 'ue4m3').read('raw')}; }}"
    return [
        f"apply_scales<{layout}, 2, {count}>(a, warp, op, {first}, {read});",
        f"apply_scales<{layout}, 1, {count}>(b, warp, op, {first + 3}, {read});",
    ]


@ROWS.of("ldmatrix", "stmatrix")
def _move_fragments(m: Modifiers) -> Semantics:
    take_aligned(m)
    m.need("m8n8")
    m.need("b16")
    count = int(m.need("x1", "x2", "x4")[1])
    how = f"<{space_of(m)}, {count}, {int(m.has('trans'))}>(warp, op, mask);"
    if m.name == "ldmatrix":
        return Semantics(f"load_matrices{how}", [U32] * count, [U64], Flow.WHOLE_WARP)
    return Semantics(f"store_matrices{how}", [], [U64, *[U32] * count], Flow.WHOLE_WARP)


@ROWS.of("movmatrix")
def _transpose(m: Modifiers) -> Semantics:
    take_aligned(m)
    m.need("m8n8")
    m.need("trans")
    lines = [
        "Result<u32> matrix;",
        "EACH_LANE matrix.set(lane, warp.value(op, 1)[lane]);",
        "transpose(matrix.lanes[0]);",
        "matrix.store(warp, op, 0, mask);",
    ]
    return Semantics("\n".join(lines), [TYPES[m.need("b16")]._replace(parts=2)], [U32], Flow.WHOLE_WARP)
