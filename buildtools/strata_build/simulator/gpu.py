"""A simulated card: it loads PTX, runs launches, and tells what became of them."""

import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from strata_build.errors import InputError
from strata_build.simulator import engine
from strata_build.simulator.errors import FaultError, RefusedLaunchError, UnknownPtxError
from strata_build.simulator.faults import report_of
from strata_build.simulator.options import Options
from strata_build.simulator.programs import Program, translate
from strata_build.simulator.ptx.storage import ModuleMemory, Region
from strata_build.simulator.ptx.syntax import parse
from strata_kernels.audit.text import counted
from strata_kernels.interop.card_figures import figures_of
from strata_kernels.processes.limits import machine_capacity
from strata_kernels.runtime.driver import Device
from strata_matrix import ARCHS, CUDAS, Arch, arch_for

DRIVER_VERSION = max(cuda.version for cuda in CUDAS)
_NOT_SIMULATED = frozenset({"wgmma", "tcgen05"})
_MOST_BLOCKS_AN_SM = 32
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_SECONDS_BETWEEN_LINES = 10


def why_not_simulated(arch: Arch) -> str | None:
    if lacking := arch.features & _NOT_SIMULATED:
        return f"its matrix products use {' and '.join(sorted(lacking))}, which the simulator does not run"
    return None


SIMULATED_ARCHS = tuple(arch for arch in ARCHS if not why_not_simulated(arch))
# The first with today's form of tensor cores, which is the T4's: the commonest old card, and the most lowered one.
USUAL_ARCH = next(arch for arch in SIMULATED_ARCHS if "ldmatrix" in arch.features)


@dataclass
class Totals:
    launches: int = 0
    instructions: int = 0


class LoadedModule:
    def __init__(self, ptx: str) -> None:
        self._module = parse(ptx)
        self._memory = ModuleMemory(self._module.variables)
        self._programs: dict[str, Program] = {}

    def kernel(self, name: str) -> Program | None:
        """Raises UnknownPtxError."""
        function = self._module.functions.get(name)
        if name not in self._programs and function and function.is_kernel:
            try:
                self._programs[name] = translate(self._module, self._memory, function)
            except UnknownPtxError as error:
                raise UnknownPtxError(f"The simulator cannot run {name}: it has {error.cause}") from None
        return self._programs.get(name)


class Gpu:
    def __init__(self, card: Device, options: Options, storages: Callable[[], Iterable[tuple[int, int]]]) -> None:
        """`storages` gives the start and the size of all memory that kernels may reach."""
        arch = arch_for(card.number)
        if not arch or (reason := why_not_simulated(arch)):
            raise InputError(f"sm{card.number} cannot be simulated: {reason if arch else 'the matrix lacks it'}.")
        self.card = card
        self.arch = arch
        self.options = options
        self.totals = Totals()
        self._storages = storages
        self._cores = machine_capacity().cores
        self._lock = threading.Lock()  # it has one stream
        self._last_line = time.monotonic()

    def occupancy(self, threads: int, shared: int) -> int:
        """By threads and shared memory. Registers are ptxas's to count."""
        figures = figures_of(self.card)
        by_shared = (figures.shared_kib_per_sm << 10) // shared if shared else _MOST_BLOCKS_AN_SM
        return min(figures.threads_per_sm // (-(-threads // 32) * 32), by_shared, _MOST_BLOCKS_AN_SM)

    def launch(
        self,
        program: Program,
        grid: Sequence[int],
        block: Sequence[int],
        shared: int,
        parameters: bytes,
        *,
        is_cooperative: bool = False,
    ) -> float | None:
        """If it is skipped, it gives the seconds that it would take. Raises FaultError or RefusedLaunchError."""
        _check_sizes(program, tuple(grid), tuple(block))
        resident = self.card.sm_count * max(1, self.occupancy(math.prod(block), program.static_shared + shared))
        if is_cooperative and math.prod(grid) > resident:
            raise RefusedLaunchError(f"a cooperative grid has {math.prod(grid)} blocks, and the card holds {resident}")
        moves_together = "nanosleep" not in self.arch.features  # it came with threads that are scheduled apart
        cores = self.options.cores or self._cores
        machine = engine.EngineSettings(self.card.sm_count, resident, moves_together, self.options.checks, cores)
        with self._lock:
            regions = _merged([*self._storages(), *program.memory.regions])
            launch = engine.SimulatedLaunch(program, tuple(grid), tuple(block), shared, parameters, regions)
            outcome = engine.run(launch, machine, self.options.seconds, lambda done: self._show(program, done))
            self.totals.launches += 1
            self.totals.instructions += outcome.instructions
        self._show(program, 1.0)
        if outcome.fault:
            raise FaultError(report_of(outcome.fault, launch))
        return outcome.estimate

    def _show(self, program: Program, done: float) -> None:
        if time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            now = f"; {program.name[:80]} is {done:.0%} done" if done < 1 else ""
            launches = counted(self.totals.launches, "launch", "launches")
            print(f"Simulating {self.arch}: {launches} so far{now}", file=sys.stderr)


def _check_sizes(program: Program, grid: tuple[int, ...], block: tuple[int, ...]) -> None:
    if not all(0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
        raise RefusedLaunchError(f"the grid is {grid}, and its sizes must be from 1 to {_LARGEST_GRID}")
    if program.required_block not in (None, block) or not 0 < math.prod(block) <= program.most_threads:
        raise RefusedLaunchError(f"the block is {block}, and the kernel is for {program.most_threads} threads")


def _merged(storages: Iterable[tuple[int, int]]) -> list[Region]:
    """Storages that share memory become one."""
    merged: list[Region] = []
    for start, size in sorted(storages):
        if merged and start < sum(merged[-1]):
            merged[-1] = Region(merged[-1].start, max(merged[-1].size, start + size - merged[-1].start))
        elif size:
            merged.append(Region(start, size))
    return merged
