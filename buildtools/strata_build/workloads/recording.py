"""Runs a workload as one card, and gathers what it launched."""

import os
import signal
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from strata_build.execution.interrupts import Interrupts
from strata_build.project import Project
from strata_build.project.recordings import Recording, read_recording
from strata_build.simulator import compiling
from strata_build.workloads import compiler_recorder, recorder
from strata_build.workloads.jit_caches import empty_jit_caches
from strata_build.workloads.running import Workload, run_workload
from strata_kernels.format.recording import Launch
from strata_kernels.format.signature import canonical
from strata_kernels.interop.toolkit import Toolkit, torchs_cuda_major
from strata_kernels.runtime.driver import Device, native_archs
from strata_matrix import CELLS

_WITHOUT_RESULTS = f"{__package__}.without_results"
_ALWAYS = ("bin/nvcc", "bin/cuobjdump", "bin/c++")  # the locked ones stand behind these, where the machine has none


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
        env |= empty_jit_caches(work) | _stand_in_compilers(work, card, on_gpu, folder, project)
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


def _stand_in_compilers(
    work: Path, card: Device, on_gpu: bool, folder: Path, project: Project | None
) -> dict[str, str]:
    """The variables that lead the workload's runs of nvcc to the recorder."""
    cells = [cell for cell in CELLS if cell.arch.number == card.number]
    own, major = project.cells if project else (), torchs_cuda_major()
    cell = max(cells, key=lambda each: (each in own, each.cuda.major == major, each.cuda.major))
    (work / recorder.NOTES).mkdir()
    session = compiler_recorder.Session(
        launches=str(work / recorder.LAUNCHES),
        refusals=str(work / recorder.REFUSALS),
        notes=str(work / recorder.NOTES),
        project=str(folder.resolve()),
        since=(work / recorder.NOTES).stat().st_mtime,  # by the file system's clock, which is coarser
        cell=cell.name,
        on_gpu=on_gpu,
        is_own_card=on_gpu and native_archs()[0] == card.number,
        import_paths=[os.path.abspath(entry) for entry in sys.path],
    )
    toolkit = Toolkit.of_machine(compiler_recorder.__name__, session)
    # Inductor looks for the others, and would take a stand-in for a reason to compile.
    toolkit = toolkit._replace(real={name: real for name, real in toolkit.real.items() if real or name in _ALWAYS})
    try:
        return toolkit.variables(toolkit.write(str(work)))
    except PermissionError as error:
        print(f"warning: runs of nvcc are not recorded, since {error}. Set TMPDIR to another folder.", file=sys.stderr)
        return {}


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
