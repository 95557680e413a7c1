"""`wmma`, which CUDA's `nvcuda::wmma` compiles to. native/warp_matrices.h does the work."""

import re

from strata_build.simulator.instructions.matrices import pack, registers_for, take_aligned, unpack
from strata_build.simulator.instructions.memory import space_of
from strata_build.simulator.instructions.model import Flow, Modifiers, Rows, Semantics, require
from strata_build.simulator.instructions.types import BYTES, TYPES, U32, U64, Type

ROWS = Rows()
_SUMS = ("f16", "f32", "f64", "s32")
_FACTORS = ("bf16", "tf32", "f64", *BYTES)
_HALVES_IN_A_FACTOR = 16  # in each lane, whatever the shape


def _shape(m: Modifiers) -> list[int]:
    take_aligned(m)
    return list(map(int, re.findall(r"\d+", m.need("m16n16k16", "m8n32k16", "m32n8k16", "m16n16k8", "m8n8k4"))))


def _run_of(kind: Type) -> int:
    return max(1, 32 // kind.bits)


def _factor_count(kind: Type, lines: int, depth: int) -> int:
    return _HALVES_IN_A_FACTOR if kind.element == "f16" else lines * depth // 32


@ROWS.of("wmma")
def _move_matrix(m: Modifiers) -> Semantics:
    rows, columns, depth = _shape(m)
    is_store = m.need("load", "store") == "store"
    which = m.need(*("d" if is_store else "abc"))
    kind = m.type(*_SUMS, *_FACTORS)
    is_along = (m.need("row", "col") == "row") != (which == "b")
    lines, length = {"a": (rows, depth), "b": (columns, depth)}.get(which, (rows, columns))
    count = _factor_count(kind, lines, depth) if which in "ab" else lines * length // 32
    registers = registers_for(kind, count)
    has_stride = len(m.widths) == 3
    stride = f"warp.value(op, {len(registers) + 1})[0]" if has_stride else length if is_along else lines
    dealt = f"Dealt<{lines}, {length}, {_run_of(kind) if which in 'ab' else 2}>"
    how = f"{space_of(m)}, u{kind.bits}, {int(is_along)}, {int(is_store)}"
    move = f"{dealt}::move<{how}>(warp, op, sums, {0 if is_store else len(registers)}, {stride});"
    strides = [U32] if has_stride else []
    bits = kind.as_bits()
    if is_store:
        code = f"require_whole_warp(warp, op, mask);\n{unpack('sums', bits.raw, bits, count, 1)}\n{move}"
        return Semantics(code, [], [U64, *registers, *strides], Flow.WHOLE_WARP)
    code = f"require_whole_warp(warp, op, mask);\nFragment<{bits.raw}, {count}> sums;\n{move}\n{pack(bits)}"
    return Semantics(code, registers, [U64, *strides], Flow.WHOLE_WARP)


@ROWS.of("wmma")
def _multiply_matrices(m: Modifiers) -> Semantics:
    rows, columns, depth = _shape(m)
    m.need("mma")
    for _ in range(2):
        m.need("row", "col")  # the loads have seen to it
    m.take("rn")
    result = m.type(*_SUMS)
    left, right = (m.type(*_FACTORS) if len(m.left) > 1 else TYPES["f16"] for _ in range(2))
    addend = m.type(*_SUMS)
    require(left.bits == right.bits)
    total = {"s32": "s32", "f64": "double"}.get(result.element, "float")
    counts = _factor_count(left, rows, depth), _factor_count(right, columns, depth), rows * columns // 32
    results = registers_for(result, counts[2])
    sources = list(map(registers_for, (left, right, addend), counts))
    require(m.widths == tuple(map(len, (results, *sources))))
    lines = [
        "require_whole_warp(warp, op, mask);",
        unpack("a", total, left, counts[0], sum(m.widths[:1])),
        unpack("b", total, right, counts[1], sum(m.widths[:2])),
        unpack("sums", total, addend, counts[2], sum(m.widths[:3])),
        f"multiply_dealt<{rows}, {columns}, {depth}, {_run_of(left)}>(a, b, sums);",
        pack(result),
    ]
    return Semantics("\n".join(lines), results, [each for part in sources for each in part], Flow.WHOLE_WARP)
