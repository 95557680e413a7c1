"""Runs a workload as one card, and gathers what it launched."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from strata_build.recording import hook
from strata_build.recording.launches import Launch, read_launches
from strata_build.workloads import run_workload
from strata_kernels.answers import Card
from strata_kernels.signature import canonical


@dataclass(frozen=True)
class Run:
    status: int
    launches: list[Launch]
    refusals: list[str]
    read_sm_count: bool


def record_run(command: Sequence[str], card: Card, *, on_gpu: bool) -> Run:
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        work = Path(name)
        for file in (hook.LAUNCHES, hook.REFUSALS):
            (work / file).touch()
        settings = {"folder": name, "card": card, "on_gpu": on_gpu}
        env = {"TRITON_INTERPRET": "0"} | ({} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
        status = run_workload(command, work, hook.__name__, settings, env)
        refusals = sorted(set((work / hook.REFUSALS).read_text(encoding="utf-8").splitlines()))
        return Run(status, read_launches([work / hook.LAUNCHES]), refusals, (work / hook.READ_SM_COUNT).exists())


def moving_constants(first: Run, second: Run) -> dict[str, list[str]]:
    """For each kernel, the constants and options whose values differ between two runs."""

    def values(run: Run) -> defaultdict[tuple[str, str], set[str]]:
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
