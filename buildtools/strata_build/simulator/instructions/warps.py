"""What the threads of a warp or a block do together: shuffles, votes, reductions and barriers."""

from strata_build.simulator.instructions.model import Flow, Modifiers, Rows, Semantics, each_lane, require
from strata_build.simulator.instructions.types import PRED, U32

ROWS = Rows()
_PARTNERS = {
    "up": "s32(lane) - step",
    "down": "lane + step",
    "bfly": "lane ^ step",
    "idx": "(lane & segment) | (step & ~segment)",
}
_VOTES = {"ballot": "ayes", "all": "ayes == voters", "any": "ayes", "uni": "!ayes || ayes == voters"}
_REDUCTIONS = {"add": "a + b", "min": "least(a, b)", "max": "most(a, b)", "and": "a & b", "or": "a | b", "xor": "a ^ b"}
_COUNTS = {"popc": "COUNT", "and": "ALL", "or": "ANY"}


def _among_members(semantics: Semantics, before: str = "") -> Semantics:
    return semantics._replace(code=f"warp.synchronize();\n{before}\n{semantics.code}", flow=Flow.MEMBERS)


@ROWS.of("shfl")
def _shuffle(m: Modifiers) -> Semantics:
    """Without `.sync`, which only Pascal allows, it is among the lanes that are there."""
    m.need("b32")
    mode = m.need(*_PARTNERS)
    waits = m.has("sync")
    results = [U32, PRED][: m.widths[0]]
    statements = [
        "s32 step = x1 & 31, segment = x2 >> 8 & 31, last = (lane & segment) | (x2 & 31 & ~segment);",
        f"s32 partner = {_PARTNERS[mode]};",
        f"bool is_valid = partner {'>=' if mode == 'up' else '<='} last;",
        "y0 = in0[is_valid ? partner : lane];",
        "y1 = -u32(is_valid);" if len(results) == 2 else "",
    ]
    semantics = each_lane(results, [U32] * (3 + waits), "\n".join(statements))
    return _among_members(semantics) if waits else semantics


@ROWS.of("vote")
def _vote(m: Modifiers) -> Semantics:
    mode = m.need(*_VOTES)
    result = m.type("b32" if mode == "ballot" else "pred")
    waits = m.has("sync")
    before = "u32 votes = 0; EACH_LANE votes |= u32(warp.value(op, 1)[lane] != 0) << lane;"
    statements = (
        f"u32 voters = mask{' & x1' if waits else ''}, ayes = votes & voters; y0 = {result.write(_VOTES[mode])};"
    )
    semantics = each_lane([result], [PRED, U32][: 1 + waits], statements)
    return _among_members(semantics, before) if waits else semantics._replace(code=before + semantics.code)


@ROWS.of("match")
def _match(m: Modifiers) -> Semantics:
    m.need("sync")
    kind = m.type("b32", "b64")
    results = [U32, PRED][: m.widths[0]]
    statements = ["EACH_LANE_OF(mask & x1) y0 |= u32(in0[lane] == x0) << lane;"]
    if m.need("any", "all") == "all":
        statements += ["y0 = y0 == (mask & x1) ? y0 : 0;", "y1 = -u32(y0 != 0);" if len(results) == 2 else ""]
    return _among_members(each_lane(results, [kind, U32], "\n".join(statements)))


@ROWS.of("redux")
def _reduce(m: Modifiers) -> Semantics:
    m.need("sync")
    kind = m.type("s32", "u32", "b32")
    statements = [
        f"auto a = {kind.read('x0')};",
        f"EACH_LANE_OF(mask & x1 & ~(1u << own)) {{ auto b = {kind.read('in0[lane]')}; ",
        f"a = {_REDUCTIONS[m.need(*_REDUCTIONS)]}; }}",
    ]
    return _among_members(each_lane([kind], [kind, U32], "\n".join(["u32 own = lane;", *statements, "y0 = a;"])))


@ROWS.of("elect")
def _elect(m: Modifiers) -> Semantics:
    m.need("sync")
    return _among_members(
        each_lane([U32, PRED], [U32], "y0 = __builtin_ctz(mask & x0 | 1u << 31); y1 = -(y0 == lane);")
    )


@ROWS.of("activemask")
def _active_mask(m: Modifiers) -> Semantics:
    return each_lane([m.type("b32")], [], "y0 = mask;")


@ROWS.of("bar")
def _warp_barrier(m: Modifiers) -> Semantics:
    m.need("warp")
    m.need("sync")
    return Semantics("warp.synchronize();", [], [U32], Flow.MEMBERS_ANYWHERE)


@ROWS.of("bar", "barrier")
def _block_barrier(m: Modifiers) -> Semantics:
    m.take("cta")
    step = m.need("sync", "arrive", "red")
    is_aligned = m.name == "bar" or m.has("aligned")
    results = [m.type("u32", "pred")] if step == "red" else []
    reduction = _COUNTS[m.need(*_COUNTS)] if results else "NO_REDUCTION"
    first = len(results)
    numbers = len(m.widths) - 2 * first  # the barrier's, and then how many threads take part
    require(numbers in (1, 2) and (is_aligned or not results))
    barrier, threads = (f"warp.value(op, {first + i})[__builtin_ctz(mask)]" if i < numbers else "0" for i in range(2))
    votes = f"EACH_LANE votes |= u32(warp.value(op, {first + numbers})[lane] != 0) << lane;" if results else ""
    arrival = f"{{{barrier}, {threads}, {int(step != 'arrive')}, {reduction}, votes}}"
    code = f"u32 votes = 0; {votes}\narrive(warp, op, mask, {arrival});"
    flow = Flow.WHOLE_WARP if is_aligned else Flow.WHOLE_WARP_ANYWHERE
    return Semantics(code, results, [U32] * numbers + [PRED] * first, flow)
