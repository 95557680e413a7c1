"""Loads, stores, atomics, fences and asynchronous copies. native/memory.h does the work."""

from strata_build.simulator.instructions.model import Flow, Modifiers, Rows, Semantics, formula, require
from strata_build.simulator.instructions.types import BITS, BYTES, FLOATS, INTEGERS, PRED, U32, U64, Type

ROWS = Rows()
SHARED = ("shared", "shared::cta", "shared::cluster")  # a launch here has no clusters, so a block is its own
OVERHANGING = "overhanging"  # no PTX has this modifier: see ptx/word_swaps.py
SCOPES = ("cta", "cluster", "gpu", "sys")
_SPACES = dict.fromkeys(SHARED, "SHARED") | {"global": "GLOBAL", "const": "GLOBAL", "local": "LOCAL", "": "GENERIC"}
_SPACES |= {"param": "PARAMETERS", "param::entry": "PARAMETERS"}
_PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")
_CACHING = (
    *("ca", "cg", "cs", "lu", "wb", "wt", "nc", "weak", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{priority}" for level in ("L1", "L2") for priority in _PRIORITIES),
)
_ELEMENTS = (*BITS, *INTEGERS, *BYTES, "b8", "f32", "f64")
_CHANGES = {
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "exch": "b",
    "cas": "a == b ? c : a",
    "add": "a + b",
    "inc": "a >= b ? 0 : a + 1",
    "dec": "a == 0 || a > b ? b : a - 1",
    "min": "least(a, b)",
    "max": "most(a, b)",
}
_FLOAT_CHANGES = {"add": "a + b", "min": "minimum(a, b)", "max": "maximum(a, b)"}


def space_of(m: Modifiers) -> str:
    return _SPACES[m.take(*_SPACES)]


def take_hints(m: Modifiers) -> list[Type]:
    """Caches change no result. A policy is one more source."""
    while m.take(*_CACHING):
        pass
    return [U64] if m.has("L2::cache_hint") else []


def _vector_length(m: Modifiers) -> int:
    return int((m.take("v2", "v4", "v8") or "v1")[1])


def _ordering(m: Modifiers) -> tuple[bool, str]:
    """Whether the access is strong, and the code that comes before it."""
    m.take(*SCOPES)
    order = m.take("volatile", "relaxed", "acquire", "release", "acq_rel", "cv")
    return bool(order), "warp.release();\n" if order in ("release", "acq_rel") else ""


@ROWS.of("ld", "ldu", "st")
def _access(m: Modifiers) -> Semantics:
    space = space_of(m)
    kind = m.type(*_ELEMENTS)
    count = _vector_length(m)
    is_strong, before = _ordering(m)
    hints = take_hints(m)
    how = f"{space}, {kind.integer}, {kind.raw}, {count}, {int(is_strong)}"
    if m.name == "st":
        return Semantics(f"{before}store<{how}>(warp, op, mask);", [], [U64, *[kind] * count, *hints], Flow.STORE)
    return Semantics(f"load<{how}, {int(m.has(OVERHANGING))}>(warp, op, mask);", [kind] * count, [U64, *hints])


def changed_bits(kind: Type, operation: str) -> str:
    """A C++ function of the old bits, two operands and whether the memory is global, which gives the new bits."""
    changes = _FLOAT_CHANGES if kind.is_float else _CHANGES
    require(operation in changes)

    def new_value(*, flushes: bool) -> str:
        parts = []
        for part in range(kind.parts):
            a, b, c = (kind.read(f"x{i} >> {part * kind.bits}", flushes=flushes) for i in range(3))
            value = f"[](auto a, auto b, auto c) {{ return {changes[operation]}; }}({a}, {b}, {c})"
            parts.append(f"{kind.raw}({kind.write(value, flushes=flushes)}) << {part * kind.bits}")
        return " | ".join(parts)

    # fp32's sums lose their subnormals in global memory, and keep them in shared memory.
    value = f"is_global ? {new_value(flushes=kind.element == 'f32')} : {new_value(flushes=False)}"
    return f"[]({kind.raw} x0, {kind.raw} x1, {kind.raw} x2, bool is_global) {{ return {value}; }}"


@ROWS.of("atom", "red")
def _atomic(m: Modifiers) -> Semantics:
    space = space_of(m)
    kind = m.type(*BITS, *INTEGERS, *FLOATS)
    count = _vector_length(m)
    operation = m.need(*_CHANGES)
    m.take("noftz")
    before = _ordering(m)[1]
    returns = m.name == "atom"
    operands = 2 if operation == "cas" else 1
    how = f"{space}, u{kind.bits * kind.parts}, {kind.raw}, {count}, {int(returns)}, {operands}"
    code = f"{before}atomic<{how}>(warp, op, mask, {changed_bits(kind, operation)});"
    sources = [U64, *[kind] * (count * operands), *take_hints(m)]
    return Semantics(code, [kind] * count if returns else [], sources, Flow.STORE)


@ROWS.of("fence", "membar")
def _fence(m: Modifiers) -> Semantics:
    m.take("sc", "acq_rel", "acquire", "release")
    m.need(*SCOPES, "gl")
    return Semantics("__atomic_thread_fence(__ATOMIC_SEQ_CST);\nwarp.release();\nwarp.acquire();", [], [])


@ROWS.of("cvta")
def _convert_address(m: Modifiers) -> Semantics:
    m.need("u64")
    sign = "-" if m.has("to") else "+"
    return formula(U64, [U64], f"a {sign} ({_SPACES[m.need(*_SPACES)]} << WINDOW_BITS)")


@ROWS.of("isspacep")
def _is_in_space(m: Modifiers) -> Semantics:
    return formula(PRED, [U64], f"resolve<GENERIC>(a).space == {_SPACES[m.need('global', 'local', *SHARED)]}")


@ROWS.of("prefetch", "prefetchu")
def _prefetch(m: Modifiers) -> Semantics:
    space_of(m)
    m.need("L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap")
    return Semantics("", [], [U64])


@ROWS.of("createpolicy")
def _create_policy(m: Modifiers) -> Semantics:
    m.need("fractional")
    m.need("b64")
    take_hints(m)
    return formula(U64, [U32] * (len(m.widths) - 1), "0")


@ROWS.of("cp")
def _copy(m: Modifiers) -> Semantics:
    m.need("async")
    m.need(*SHARED)
    m.need("global")
    hints = take_hints(m)
    sizes = len(m.widths) - len(hints) - 2
    require(sizes in (1, 2))
    # A second size is how many bytes to read. It may be a predicate instead, which is all ones if none are to be.
    given = f"warp.value(op, {1 + sizes})[lane]"
    code = f"copy_async(warp, op, mask, [&](u32 lane, u32 size) {{ return {given} == ~0u ? 0 : {given}; }});"
    return Semantics(code, [], [U64, U64, *[U32] * sizes, *hints], Flow.STORE)


@ROWS.of("cp")
def _copy_groups(m: Modifiers) -> Semantics:
    m.need("async")
    step = m.need("commit_group", "wait_group", "wait_all")
    if step == "wait_group":
        return Semantics("land_copies(warp, mask, warp.value(op, 0)[0]);", [], [U32])
    return Semantics("commit_copies(warp, mask);" if step == "commit_group" else "land_copies(warp, mask, -1);", [], [])
