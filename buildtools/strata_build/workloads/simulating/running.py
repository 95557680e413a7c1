"""Runs a workload on one simulated card."""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from strata_build.project import Project
from strata_build.project.recordings import Recording
from strata_build.simulator import compiling
from strata_build.simulator.gpu import SIMULATED_ARCHS
from strata_build.simulator.options import Options
from strata_build.workloads.running import Workload, run_workload
from strata_build.workloads.simulating.journal import Findings, Journal
from strata_kernels.format.manifest import Manifest
from strata_kernels.runtime.driver import Device
from strata_matrix import Arch


@dataclass(frozen=True)
class SimulatedRun:
    status: int
    findings: Findings

    @property
    def ok(self) -> bool:
        found = self.findings
        return bool(found.launches) and not (self.status or found.faults or found.skipped or found.refusals)


def card_for(arch: Arch, project: Project | None) -> Device:
    """The first of the project's own cards of that arch, since its recording may depend on their SM counts."""
    own = next((card for card in (project.cards if project else ()) if card.number == arch.number), None)
    card = Device(0, own.name, own.number, own.sm_count, arch.shared_limit) if own else Device.typical(arch)
    return card._replace(is_simulated=True)


def verifiable_archs(project: Project, recording: Recording) -> tuple[Arch, ...]:
    """Those for which `verify` can compare the project's own workload with no GPU."""
    has_triton = project.kernels or recording.launches
    has_host_code = project.libraries or project.extensions or recording.compiled_sources
    return SIMULATED_ARCHS if project.workload and has_triton and not has_host_code else ()


def simulation_env(work: Path) -> dict[str, str]:
    """It also compiles the simulator, so that the workload's processes do not each start to."""
    compiling.prepare()
    # A later run on a real GPU must not find what is made here. Triton's old code may also name another file.
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(work / "inductor"), "TRITON_CACHE_DIR": str(work / "triton")}
    return caches | {"TRITON_INTERPRET": "0"}


def simulate(
    workload: Workload, card: Device, options: Options, manifest: Manifest | None, *, keeps_stdout: bool
) -> SimulatedRun:
    with tempfile.TemporaryDirectory(prefix="strata-", ignore_cleanup_errors=True) as name:
        work = Path(name)
        arguments = {"folder": name, "card": card, "options": options, "cell_folder": manifest and manifest.folder}
        out = sys.__stdout__ if keeps_stdout else sys.__stderr__
        status = run_workload(workload, work, f"{__package__}.simulated", arguments, simulation_env(work), out)
        return SimulatedRun(status, Journal(work).read())
