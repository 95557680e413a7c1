"""Puts a fault into words: the kernel, the thread, what it did, and where in the source."""

import enum
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strata_build.simulator.engine import NativeFault, SimulatedLaunch
from strata_build.simulator.ptx.syntax import PtxModule, SourceLine, Statement

_NOBODY = 0xFFFFFFFF
_NEARBY = 1 << 16


class FaultKind(enum.IntEnum):
    """As `FaultKind` in native/machine.h."""

    OUTSIDE_GLOBAL = 1
    OUTSIDE_SHARED = enum.auto()
    OUTSIDE_LOCAL = enum.auto()
    OUTSIDE_PARAMETERS = enum.auto()
    MISALIGNED = enum.auto()
    NEVER_WRITTEN = enum.auto()
    RACE = enum.auto()
    COPY_IN_FLIGHT = enum.auto()
    NOT_REACHED = enum.auto()
    SKIPPED_BARRIER = enum.auto()
    OTHER_BARRIER = enum.auto()
    HANG = enum.auto()
    HANG_IN_STEP = enum.auto()
    TRAP = enum.auto()
    ASSERTION = enum.auto()
    UNDEFINED = enum.auto()


HANGS = {FaultKind.HANG, FaultKind.HANG_IN_STEP}
_OF_TWO_THREADS = {
    FaultKind.RACE,
    FaultKind.COPY_IN_FLIGHT,
    FaultKind.NOT_REACHED,
    FaultKind.SKIPPED_BARRIER,
    FaultKind.OTHER_BARRIER,
    FaultKind.HANG_IN_STEP,
}


@dataclass(frozen=True)
class Site:
    """Where one thread is."""

    thread: str
    instruction: str
    ptx_line: int
    source: str  # empty if the PTX has no line information

    def __str__(self) -> str:
        in_ptx = f"line {self.ptx_line} of its PTX: {self.instruction}"
        return (
            f"{self.thread} is at {self.source}\n    which is {in_ptx}"
            if self.source
            else f"{self.thread} is at {in_ptx}"
        )


@dataclass(frozen=True)
class FaultReport:
    kernel: str
    ptx_sha256: str
    kind: FaultKind
    what: str
    sites: tuple[Site, ...]  # the thread at fault comes first
    note: str = ""

    def with_sources(self, sources: Sequence[str]) -> "FaultReport":
        sites = (replace(site, source=source) for site, source in zip(self.sites, [*sources, ""], strict=False))
        return replace(self, sites=tuple(sites))

    def __str__(self) -> str:
        return "\n  ".join([f"{self.kernel}: {self.what}.", *map(str, self.sites), *filter(None, [self.note])])


def report_of(fault: NativeFault, launch: SimulatedLaunch) -> FaultReport:
    kind = FaultKind(fault.kind)
    thread = _thread(fault.thread, launch)
    other = _thread(fault.other_thread, launch)
    sites = [_site(thread, fault.op, launch)]
    if kind in _OF_TWO_THREADS and fault.other_thread != _NOBODY:
        sites.append(_site(other, fault.other_op, launch))
    what = f"{thread} of block ({', '.join(map(str, fault.block))}) {_what(kind, fault, launch, other)}"
    return FaultReport(launch.program.name, launch.program.module.sha256, kind, what, tuple(sites))


def _what(kind: FaultKind, fault: NativeFault, launch: SimulatedLaunch, other: str) -> str:
    program = launch.program
    access = f"{'writes' if fault.is_write else 'reads'} {fault.size} byte{'s' if fault.size > 1 else ''}"
    offset = fault.address - (2**32 if 2**31 <= fault.address < 2**32 else 0)
    in_shared = f"{access} of shared memory at offset {offset}"
    match kind:
        case FaultKind.OUTSIDE_GLOBAL:
            return f"{access} outside every tensor's storage, {_whereabouts(fault.address, launch)}"
        case FaultKind.OUTSIDE_SHARED:
            return f"{in_shared}, outside the block's {program.static_shared + launch.dynamic_shared} bytes"
        case FaultKind.OUTSIDE_LOCAL:
            return f"{access} of local memory at offset {offset}, outside its {program.local_bytes} bytes"
        case FaultKind.OUTSIDE_PARAMETERS:
            return f"{access} at offset {offset} of its parameters, which are {len(launch.parameters)} constant bytes"
        case FaultKind.MISALIGNED:
            return (
                f"{access} at the misaligned address {fault.address:#x}, which is no multiple of {fault.other_thread}"
            )
        case FaultKind.NEVER_WRITTEN:
            return f"{in_shared}, which was never written"
        case FaultKind.RACE:
            earlier = "read" if fault.is_write else "write"
            return f"{in_shared}, which races with a {earlier} by {other}: no barrier is between them"
        case FaultKind.COPY_IN_FLIGHT:
            return f"{in_shared}, which races with a cp.async that {other} has not waited for"
        case FaultKind.NOT_REACHED if fault.other_thread == _NOBODY:
            return "waits at a barrier that not all reach: it counts on more threads than are left"
        case FaultKind.NOT_REACHED | FaultKind.OTHER_BARRIER:
            return f"waits at a barrier that not all reach: {other} waits somewhere else"
        case FaultKind.SKIPPED_BARRIER:
            return f"waits at a barrier that not all reach: {other} went round it"
        case FaultKind.HANG:
            unstarted = f", and {fault.address} more blocks cannot start until one ends" if fault.address else ""
            return f"hangs: it is in a loop that no running thread will ever end{unstarted}"
        case FaultKind.HANG_IN_STEP:
            return (
                f"can hang on Pascal, where a warp's threads move together: {other} cannot go on until this loop ends. "
                "Do what the loop waits for inside it, or let one thread of each warp wait"
            )
        case FaultKind.TRAP:
            return "runs a trap"
        case FaultKind.ASSERTION:
            return f"fails the assertion {fault.text.decode(errors='replace')}"
    return str(fault.text.decode())


def _whereabouts(address: int, launch: SimulatedLaunch) -> str:
    """Beside the nearest storage that a parameter points into."""
    near = []
    for number, parameter in enumerate(launch.program.parameters):
        pointer = int.from_bytes(launch.parameters[parameter.address : parameter.address + 8], "little")
        for start, size in launch.regions if parameter.size == 8 else ():
            if start <= pointer < start + size:
                near.append((max(start - address, address - start - size), number, address - start, size))
    if not near or min(near)[0] > _NEARBY:
        return f"at the address {address:#x}"
    _, number, offset, size = min(near)
    return f"at offset {offset} of the {size} bytes that parameter {number} points into"


def _thread(number: int, launch: SimulatedLaunch) -> str:
    width, height, depth = launch.block
    if height == depth == 1:
        return f"thread {number}"
    return f"thread ({number % width}, {number // width % height}, {number // width // height})"


def _site(thread: str, op: int, launch: SimulatedLaunch) -> Site:
    statement = launch.program.statements[op]
    return Site(thread, str(statement), statement.place.line, source_of(statement, launch.program.module))


def source_of(statement: Statement, module: PtxModule) -> str:
    if not (source := statement.place.source):
        return ""
    # What was inlined from a toolkit's header or from Triton's own functions says little, so its caller is named too.
    caller = _spelled(source.caller, module) if isinstance(source.caller, SourceLine) else source.caller
    return _spelled(source, module) + (f"\n    called from {caller}" if caller else "")


def _spelled(source: SourceLine, module: PtxModule) -> str:
    file = module.files.get(source.file, "?")
    text = linecache.getline(file, source.line).strip()[:160]
    return f"{file}:{source.line}{f': {text}' if text else ''}"
