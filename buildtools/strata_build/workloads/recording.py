"""Runs a workload as one card, and gathers what it launched."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from strata_build.project.recordings import Launch, read_launches
from strata_build.workloads import recorder, run_workload
from strata_kernels.format.signature import canonical
from strata_kernels.runtime.driver import Device


@dataclass(frozen=True)
class RecordedRun:
    status: int
    launches: list[Launch]
    refusals: list[str]
    read_sm_count: bool


def record_run(command: Sequence[str], card: Device, *, on_gpu: bool) -> RecordedRun:
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        work = Path(name)
        for file in (recorder.LAUNCHES, recorder.REFUSALS):
            (work / file).touch()
        settings = {"folder": name, "card": card, "on_gpu": on_gpu}
        env = {"TRITON_INTERPRET": "0"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        status = run_workload(command, work, recorder.__name__, settings, env)
        refusals = sorted(set((work / recorder.REFUSALS).read_text(encoding="utf-8").splitlines()))
        return RecordedRun(
            status, read_launches([work / recorder.LAUNCHES]), refusals, (work / recorder.READ_SM_COUNT).exists()
        )


def moving_constants(first: RecordedRun, second: RecordedRun) -> dict[str, list[str]]:
    """For each kernel, the constants and options whose values differ between two runs."""

    def values(run: RecordedRun) -> defaultdict[tuple[str, str], set[str]]:
        found: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for launch in run.launches:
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
