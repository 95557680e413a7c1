"""Special registers, traps, printing, and what only steers a real card's timing."""

from strata_build.simulator.instructions.model import Modifiers, Rows, Semantics, formula
from strata_build.simulator.instructions.types import U32, U64

ROWS = Rows()
_LAUNCH = "warp.block->launch->"
_TIME = "__builtin_ia32_rdtsc()"
_REGISTERS = {
    "tid_x": f"warp.thread(lane) % {_LAUNCH}block[0]",
    "tid_y": f"warp.thread(lane) / {_LAUNCH}block[0] % {_LAUNCH}block[1]",
    "tid_z": f"warp.thread(lane) / {_LAUNCH}block[0] / {_LAUNCH}block[1]",
    "laneid": "lane",
    "warpid": "warp.index",
    "nwarpid": "MOST_WARPS",
    "smid": f"warp.block->number % {_LAUNCH}sm_count",
    "nsmid": f"{_LAUNCH}sm_count",
    "lanemask_eq": "1u << lane",
    "lanemask_lt": "(1u << lane) - 1",
    "lanemask_le": "(2u << lane) - 1",
    "lanemask_gt": "-(2u << lane)",
    "lanemask_ge": "-(1u << lane)",
    "dynamic_smem_size": f"{_LAUNCH}dynamic_shared_bytes",
    "total_smem_size": f"{_LAUNCH}shared_bytes",
    "cluster_ctarank": "0",
    "cluster_nctarank": "1",
    **dict.fromkeys(("clock", "clock64", "globaltimer", "globaltimer_lo"), _TIME),
    "globaltimer_hi": f"{_TIME} >> 32",
}
for _number, _axis in enumerate("xyz"):
    _REGISTERS[f"ntid_{_axis}"] = f"{_LAUNCH}block[{_number}]"
    _REGISTERS[f"ctaid_{_axis}"] = _REGISTERS[f"clusterid_{_axis}"] = f"warp.block->index[{_number}]"
    _REGISTERS[f"nctaid_{_axis}"] = _REGISTERS[f"nclusterid_{_axis}"] = f"{_LAUNCH}grid[{_number}]"


@ROWS.of("special")
def _read_special(m: Modifiers) -> Semantics:
    """No PTX has this name: the translation reads each special register with it."""
    return formula(U64, [], _REGISTERS[m.need(*_REGISTERS)])


@ROWS.of("call")
def _print(m: Modifiers) -> Semantics:
    m.need("vprintf")
    return formula(U32, [U64, U64], "mask >> lane & 1 ? print(warp, op, lane, a, b) : 0")


@ROWS.of("call")
def _assert(m: Modifiers) -> Semantics:
    m.need("__assertfail")
    message, file, line = (f"Source<u64>(warp, op, {number})[lane]" for number in (1, 2, 3))
    return Semantics(f"EACH_LANE_OF(mask) fail_assertion(warp, op, lane, {message}, {file}, {line});", [U32], [U64] * 5)


@ROWS.of("trap", "brkpt")
def _trap(m: Modifiers) -> Semantics:
    return Semantics("fail(warp, op, __builtin_ctz(mask), {.kind = TRAP});", [], [])


@ROWS.of("nanosleep")
def _sleep(m: Modifiers) -> Semantics:
    return Semantics("warp.polled = true;", [], [m.type("u32")])


@ROWS.of("griddepcontrol")
def _order_grids(m: Modifiers) -> Semantics:
    """Each launch has ended before the next starts."""
    m.need("launch_dependents", "wait")
    return Semantics("", [], [])


@ROWS.of("setmaxnreg")
def _share_registers(m: Modifiers) -> Semantics:
    m.need("inc", "dec")
    m.need("sync")
    m.need("aligned")
    return Semantics("", [], [m.type("u32")])
