"""Runs one launch on the native engine, and stops it if it would take too long."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from ctypes import c_uint32, c_uint64
from typing import NamedTuple

from strata_build.simulator import compiling
from strata_build.simulator.programs import Buffer, Program
from strata_build.simulator.ptx.storage import Region

_POLL_SECONDS = 0.2
_SECONDS_BEFORE_ESTIMATE = 2.0


class SimulatedLaunch(NamedTuple):
    program: Program
    grid: tuple[int, ...]
    block: tuple[int, ...]
    dynamic_shared: int
    parameters: bytes
    regions: Sequence[Region]  # in order, and apart


class EngineSettings(NamedTuple):
    sm_count: int
    most_resident: int  # blocks, over all SMs
    moves_together: bool  # a warp's threads do
    checks: bool
    cores: int


class NativeFault(ctypes.Structure):
    """As `Fault` in native/machine.h."""

    _fields_ = (
        ("address", c_uint64),
        *((name, c_uint32) for name in ("kind", "size", "is_write", "other_thread", "other_op", "thread", "op")),
        ("block", c_uint32 * 3),
        ("text", ctypes.c_char * 512),
    )


class GridProgress(ctypes.Structure):
    _fields_ = (("blocks", c_uint64), ("instructions", c_uint64))


class LaunchEnd(NamedTuple):
    instructions: int  # of single threads, leaving out those whose guard was false
    fault: NativeFault | None
    estimate: float | None = None  # the seconds that it would have taken at least, if it was stopped for that


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("ops", "constants", "parameters", "regions")),
        *((name, c_uint32) for name in ("op_count", "region_count")),
        *((name, c_uint32 * 3) for name in ("grid", "block")),
        *((f"{name}_bytes", c_uint32) for name in ("register", "parameter", "local", "shared", "dynamic_shared")),
        *((name, c_uint32) for name in ("sm_count", "most_resident", "workers", "moves_together", "checks")),
    )


def run(
    launch: SimulatedLaunch, machine: EngineSettings, seconds: float, on_wait: Callable[[float], None]
) -> LaunchEnd:
    """`on_wait` hears, several times a second, what fraction of the blocks is done."""
    program = launch.program
    parameters = Buffer(launch.parameters)
    regions = (c_uint64 * (2 * len(launch.regions)))(*(number for region in launch.regions for number in region))
    native = _Launch(
        program.ops.address,
        program.constants.address,
        parameters.address,
        ctypes.addressof(regions),
        len(program.statements),
        len(launch.regions),
        launch.grid,
        launch.block,
        program.register_bytes,
        len(launch.parameters),
        program.local_bytes,
        program.static_shared + launch.dynamic_shared,
        launch.dynamic_shared,
        machine.sm_count,
        machine.most_resident,
        machine.cores,
        machine.moves_together,
        machine.checks,
    )
    engine = compiling.engine()
    engine.strata_start_grid.restype = ctypes.c_void_p
    engine.strata_wait_for_grid.restype = ctypes.c_bool
    progress = GridProgress()
    fault = NativeFault()
    answers = ctypes.c_double(_POLL_SECONDS), ctypes.byref(progress), ctypes.byref(fault)
    blocks = math.prod(launch.grid)
    start = time.monotonic()
    grid = ctypes.c_void_p(engine.strata_start_grid(ctypes.byref(native)))
    try:
        while not engine.strata_wait_for_grid(grid, *answers):
            spent = time.monotonic() - start
            # The first blocks may be the longest, as under a causal mask, so only half of the estimate is believed.
            at_least = max(spent, spent * blocks / (progress.blocks + machine.cores) / 2)
            if at_least > seconds and spent > min(seconds, _SECONDS_BEFORE_ESTIMATE):
                return LaunchEnd(progress.instructions, None, at_least)
            on_wait(progress.blocks / blocks)
    finally:
        engine.strata_end_grid(grid)
    return LaunchEnd(progress.instructions, fault if fault.kind else None)
