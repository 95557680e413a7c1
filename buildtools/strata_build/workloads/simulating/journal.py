"""What the simulator found in a workload's processes, in a file that they share."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from strata_build.simulator.driver import Event, RefusedKernel, Skipped
from strata_build.simulator.faults import FaultKind, FaultReport, Site
from strata_build.workloads.hooks import append_row


@dataclass
class Findings:
    launches: dict[str, int] = field(default_factory=dict)  # that ran to their end, for each kernel
    faults: list[FaultReport] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    refusals: list[RefusedKernel] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)


class Journal:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "simulated.jsonl"

    def add_event(self, event: Event) -> None:
        append_row(str(self._file), {type(event).__name__: asdict(event)})

    def add_launch(self, kernel: str) -> None:
        append_row(str(self._file), {"launch": kernel})

    def add_miss(self, why: str) -> None:
        append_row(str(self._file), {"miss": why})

    def read(self) -> Findings:
        found = Findings()
        for line in self._file.read_bytes().splitlines() if self._file.exists() else ():
            match json.loads(line):
                case {"launch": kernel}:
                    found.launches[kernel] = found.launches.get(kernel, 0) + 1
                case {"miss": why} if why not in found.misses:
                    found.misses.append(why)
                case {"FaultReport": row}:
                    sites = tuple(Site(**site) for site in row["sites"])
                    found.faults.append(FaultReport(**row | {"kind": FaultKind(row["kind"]), "sites": sites}))
                case {"Skipped": row}:
                    found.skipped.append(Skipped(**row | {"grid": tuple(row["grid"])}))
                case {"RefusedKernel": row} if RefusedKernel(**row) not in found.refusals:
                    found.refusals.append(RefusedKernel(**row))
        return found
