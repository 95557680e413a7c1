"""mbarriers, and the bulk copies that report to them. native/bulk_copies.h does the work."""

from strata_build.simulator.instructions.memory import SCOPES, SHARED, changed_bits, space_of, take_hints
from strata_build.simulator.instructions.model import Flow, Modifiers, Rows, Semantics, require
from strata_build.simulator.instructions.types import PRED, TYPES, U32, U64

ROWS = Rows()
_COMPLETION = "mbarrier::complete_tx::bytes"
_FIELDS = {
    "global_address": "map.address = value",
    "rank": "map.rank = value + 1",
    "elemtype": "map.type = value < 8 || value > 10 ? value : value == 8 ? 10 : value - 1",  # in the driver's order
    "interleave_layout": "map.interleave = value",
    "swizzle_mode": "map.swizzle = value",
    "fill_mode": "map.fills_with_nan = value",
}
_FIELDS_OF_AXES = {
    "box_dim": "map.box[axis] = value",
    "global_dim": "map.sizes[axis] = value",
    "global_stride": "map.strides[axis] = value",
    "element_stride": "map.steps[axis] = value",
}
_REDUCED = {2: "u32", 3: "s32", 4: "u64", 5: "s64", 6: "f16", 7: "f32", 9: "bf16"}  # by the driver's numbers


def _source(number: int, raw: str = "u32") -> str:
    return f"Source<{raw}>(warp, op, {number})[lane]"


def _on_barrier(m: Modifiers, number: int, statements: str, place: int = 0) -> str:
    barrier = f"MBarrier barrier(warp, op, lane, address_in<{space_of(m)}>(warp, op, {number}, {place}, lane));"
    return f"EACH_LANE_OF(mask) {{ {barrier}\n{statements} }}"


def _take_ordering(m: Modifiers) -> None:
    m.need("b64")
    m.take(*SCOPES)
    m.take("acquire", "release", "relaxed")


@ROWS.of("mbarrier")
def _set_up(m: Modifiers) -> Semantics:
    step = m.need("init", "inval", "expect_tx")
    _take_ordering(m)
    if step == "inval":
        space_of(m)
        return Semantics("", [], [U64])
    statement = f"barrier.start({_source(1)});" if step == "init" else f"barrier.change(0, {_source(1)});"
    return Semantics(_on_barrier(m, 0, statement), [], [U64, U32])


@ROWS.of("mbarrier")
def _arrive(m: Modifiers) -> Semantics:
    m.need("arrive")
    _take_ordering(m)
    m.take("noComplete")
    given = _source(2) if len(m.widths) == 3 else "1"
    change = f"1, {given}" if m.has("expect_tx") else f"{given}, 0"
    arrivals = _on_barrier(m, 1, f"state.set(lane, barrier.change({change}));")
    code = f"warp.release();\nResult<u64> state;\n{arrivals}\nstate.store(warp, op, 0, mask);"
    return Semantics(code, [U64], [U64, U32][: len(m.widths) - 1])


@ROWS.of("mbarrier")
def _wait(m: Modifiers) -> Semantics:
    m.need("test_wait", "try_wait")
    _take_ordering(m)
    tests = _on_barrier(m, 1, f"done.set(lane, -u32(barrier.has_passed({_source(2)})));")
    m.take("parity")  # a state is its phase here
    code = f"Result<u32> done;\n{tests}\ndone.store(warp, op, 0, mask);"
    return Semantics(code, [PRED], [U64, U32, U32][: len(m.widths) - 1])


@ROWS.of("cp")
def _arrive_after_copies(m: Modifiers) -> Semantics:
    m.need("async")
    m.need("mbarrier")
    m.need("arrive")
    m.need("b64")
    arrivals = _on_barrier(m, 0, f"barrier.change({int(m.has('noinc'))}, 0);")
    return Semantics(f"land_copies(warp, mask, -1);\nwarp.release();\n{arrivals}", [], [U64])


def _take_tensor(m: Modifiers) -> int:
    for word in ("async", "bulk", "tensor"):
        m.need(word)
    return int(m.need("1d", "2d", "3d", "4d", "5d")[0])


@ROWS.of("cp")
def _load_tile(m: Modifiers) -> Semantics:
    rank = _take_tensor(m)
    m.need(_COMPLETION)
    m.need("global")
    gathers = m.take("tile", "tile::gather4") == "tile::gather4"
    coordinates = 5 if gathers else rank
    copy = f"u32 bytes = load_tile(warp, op, lane, {rank}, {int(gathers)}); warp.release(); barrier.change(0, -bytes);"
    code = _on_barrier(m, 2 + coordinates, copy, place=2)
    return Semantics(code, [], [U64, U64, *[U32] * coordinates, U64, *take_hints(m)], Flow.STORE)


@ROWS.of("cp")
def _store_tile(m: Modifiers) -> Semantics:
    rank = _take_tensor(m)
    for word in ("global", "bulk_group"):
        m.need(word)
    m.need(*SHARED)
    m.take("tile")
    if m.has("reduce"):
        operation = m.need("add", "min", "max", "and", "or", "xor", "inc", "dec")
        kinds = {number: TYPES[name] for number, name in _REDUCED.items()}
        place = "warp, op, lane, at, from"
        cases = [
            f"case {number}: return reduce_element<u{kind.bits}>({place}, {changed_bits(kind, operation)});"
            for number, kind in kinds.items()
            if not kind.is_float or operation in ("add", "min", "max")
        ]
        put = (
            f'switch (type) {{ {" ".join(cases)} }} fail_undefined(warp, op, lane, "cannot reduce its tensor\'s type");'
        )
    else:
        put = "write_bytes(warp, op, lane, at, size, size, from, 0);"
    each = f"[&](Address at, const u8 *from, u32 size, u32 type) {{ {put} }}"
    code = f"EACH_LANE_OF(mask) store_tile(warp, op, lane, {rank}, {each});"
    return Semantics(code, [], [U64, *[U32] * rank, U64, *take_hints(m)], Flow.STORE)


@ROWS.of("cp")
def _bulk_groups(m: Modifiers) -> Semantics:
    """A bulk copy is done when it is issued."""
    m.need("async")
    m.need("bulk")
    m.take("read")
    return Semantics("", [], [U32] if m.need("commit_group", "wait_group") == "wait_group" else [])


@ROWS.of("fence")
def _proxy_fence(m: Modifiers) -> Semantics:
    m.need("proxy", "mbarrier_init")
    m.take("async", "tensormap::generic")
    m.take("global", *SHARED)
    m.take("acquire", "release")
    m.take(*SCOPES)
    require(len(m.widths) in (0, 2))
    return Semantics("", [], [U64, U32][: len(m.widths)])


@ROWS.of("tensormap")
def _replace_field(m: Modifiers) -> Semantics:
    for word in ("replace", "tile", "b1024"):
        m.need(word)
    kind = m.type("b32", "b64")
    name = m.need(*_FIELDS, *_FIELDS_OF_AXES)
    has_axis = name in _FIELDS_OF_AXES
    values = f"u32 axis = {_source(1)} % MOST_AXES; u64 value = {_source(1 + has_axis, kind.raw)};"
    change = f"[&](TensorMap &map) {{ {values} {(_FIELDS | _FIELDS_OF_AXES)[name]}; }}"
    code = f"EACH_LANE_OF(mask) change_map(warp, op, lane, address_in<{space_of(m)}>(warp, op, 0, 0, lane), {change});"
    return Semantics(code, [], [U64, *[U32] * has_axis, kind])


@ROWS.of("tensormap")
def _publish_map(m: Modifiers) -> Semantics:
    for word in ("cp_fenceproxy", "global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"):
        m.need(word)
    m.need(*SCOPES)
    return Semantics("publish_map(warp, op);", [], [U64, U64, U32], Flow.WHOLE_WARP)
