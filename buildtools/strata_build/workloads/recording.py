"""Runs a workload as one card, and gathers what it launched."""

import os
import signal
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from strata_build.execution.interrupts import Interrupts
from strata_build.project import Project
from strata_build.project.recordings import Recording, read_recording
from strata_build.simulator import compiling
from strata_build.workloads import recorder
from strata_build.workloads.running import Workload, run_workload
from strata_kernels.format.recording import Launch
from strata_kernels.format.signature import canonical
from strata_kernels.runtime.driver import Device, native_archs

_WITHOUT_RESULTS = f"{__package__}.without_results"


@dataclass(frozen=True)
class RecordedRun:
    status: int
    recording: Recording
    refusals: list[str]
    read_sm_count: bool
    warnings: list[str]
    interrupted: bool

    @property
    def launches(self) -> list[Launch]:
        return list(self.recording.launches)


def record_run(
    workload: Workload,
    card: Device,
    *,
    interrupts: Interrupts,
    on_gpu: bool,
    interprets: bool = False,
    folder: Path = Path(),
    project: Project | None = None,
) -> RecordedRun:
    """The paths of extensions' sources are recorded from `folder`."""
    with tempfile.TemporaryDirectory(prefix="strata-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        for file in (recorder.LAUNCHES, recorder.REFUSALS, recorder.WARNINGS):
            (work / file).touch()
        arguments = {"folder": name, "card": card, "on_gpu": on_gpu, "interprets": interprets}
        arguments |= {"project": str(folder.resolve()), "declared": _declared_sources(project) if project else {}}
        env = {"TRITON_INTERPRET": "0", "STRATA_RECORDING": "gpu" if on_gpu else "no-gpu"}
        # An entry of the machine's own cache might hold a choice that was benchmarked, or that an older release made.
        env |= {"TORCHINDUCTOR_CACHE_DIR": str(work / "inductor")}
        if not on_gpu and interprets:
            compiling.prepare()
        elif not on_gpu:
            env["PYTEST_PLUGINS"] = ",".join(filter(None, [os.environ.get("PYTEST_PLUGINS"), _WITHOUT_RESULTS]))
        if not on_gpu and native_archs():  # only then, since some engines read the variable themselves
            env["CUDA_VISIBLE_DEVICES"] = ""
        try:
            with interrupts.let_through():
                status = run_workload(workload, work, recorder.__name__, arguments, env)
                interrupted = False
        except KeyboardInterrupt:
            status = -signal.SIGINT
            interrupted = True
        refusals, warnings = (
            sorted(set((work / file).read_text(encoding="utf-8").splitlines()))
            for file in (recorder.REFUSALS, recorder.WARNINGS)
        )
        # A process that was killed may have written half a line.
        (work / "whole").write_bytes((work / recorder.LAUNCHES).read_bytes().rpartition(b"\n")[0])
        read_sm_count = (work / recorder.READ_SM_COUNT).exists()
        return RecordedRun(status, read_recording([work / "whole"]), refusals, read_sm_count, warnings, interrupted)


def _declared_sources(project: Project) -> dict[str, list[str]]:
    return {
        extension.name: [os.fsdecode((project.folder / source).read_bytes()) for source in extension.sources]
        for extension in project.extensions
    }


def moving_constants(first: RecordedRun, second: RecordedRun) -> dict[str, list[str]]:
    """For each kernel, the constants and options whose values differ between two runs."""

    def values(run: RecordedRun) -> defaultdict[tuple[str, str], set[str]]:
        found: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for launch in (each for each in run.launches if not each.torch):  # whose card is pinned
            for config, _ in launch.candidates():
                for name, value in (launch.constants | config).items():
                    found[launch.function, name].add(canonical(value))
        return found

    before, after = values(first), values(second)
    moving: defaultdict[str, list[str]] = defaultdict(list)
    for function, name in sorted({*before, *after}):
        if before[function, name] != after[function, name]:
            moving[function].append(name)
    return moving
