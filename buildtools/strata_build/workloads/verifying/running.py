"""Runs a workload with one cell's wheel or with live compiles, and gathers how it compared with the plain tools."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from strata_build.project import Project
from strata_build.workloads.running import Workload, run_workload
from strata_build.workloads.simulating.running import simulation_env
from strata_build.workloads.verifying.budget import Tally
from strata_build.workloads.verifying.cuda_code.running import verify_cuda_code
from strata_build.workloads.verifying.findings import CellVerdict, RunFinding
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import Json
from strata_kernels.runtime.driver import Device
from strata_matrix import Arch

_NOTHING_COMPARED = (
    "No launch was compared. The workload must launch its Triton kernels on the GPU, run on Python 3.11 or later "
    "without -I, -E or -S, and pass PYTHONPATH on to its child processes."
)


@dataclass(frozen=True)
class Setting:
    arch: Arch  # whose code is verified
    device: Device  # that runs it
    budget: float  # in seconds, as is the next
    launch_limit: float

    @property
    def level(self) -> str:
        if self.device.is_simulated:
            return "simulated"
        return "native" if self.arch.number == self.device.number else "replayed"

    def __str__(self) -> str:
        return f"{self.level} {'as the' if self.device.is_simulated else 'on'} {self.device.name}"


def verify(
    workload: Workload, manifest: Manifest | None, setting: Setting, project: Project | None = None
) -> CellVerdict:
    """With no manifest, it is live compiles that are verified. The project has the sources that it declares."""
    has_cuda_code = bool(manifest and any(not each.left_out for each in manifest.libraries()))
    has_launches = not (manifest and has_cuda_code) or bool(manifest.variants())
    findings, uncompared = _compare_launches(workload, manifest, setting) if has_launches else ([], {})
    if manifest and has_cuda_code and not any(each.result == "failed" for each in findings):
        findings += verify_cuda_code(workload, manifest, setting.device, project)
    if not any(each.compared or (each.result == "failed" and not each.kernel) for each in findings):
        findings.append(RunFinding("failed", _NOTHING_COMPARED if has_launches else "Nothing was compared."))
    held = _held_by(manifest) if manifest else {each.kernel for each in findings if each.kernel}
    return CellVerdict.of(held, findings, uncompared, setting.level)


def _compare_launches(
    workload: Workload, manifest: Manifest | None, setting: Setting
) -> tuple[list[RunFinding], dict[str, int]]:
    """With plain Triton. The counts are of the launches that were not compared."""
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        work = Path(name)
        file = work / "findings.jsonl"
        file.touch()
        folder = manifest.folder if manifest else None
        arguments: Json = {"cell_folder": folder, "findings": str(file), "seconds": setting.budget}
        # With a cache of its own, no reference is one that an earlier run compiled with other answers.
        env = {"TRITON_CACHE_DIR": str(work / "triton"), "TRITON_INTERPRET": "0", "TRITON_STORE_BINARY_ONLY": "0"}
        env |= {"STRATA_KERNELS_AS": setting.arch.name} if setting.level == "replayed" else {}
        if setting.device.is_simulated:
            arguments |= {"simulated": setting.device, "launch_limit": setting.launch_limit}
            env |= simulation_env(work)
        status = run_workload(workload, work, f"{__package__}.verifier", arguments, env)
        findings = [RunFinding(**json.loads(line)) for line in file.read_bytes().splitlines()]
        held = _held_by(manifest) if manifest else {each.kernel for each in findings if each.kernel}
        uncompared = {name: count for name in sorted(held) if (count := Tally(work).of(name))}
    if status:
        findings.append(RunFinding("failed", f"The workload ended with status {status}."))
    return findings, uncompared


def _held_by(manifest: Manifest) -> set[str]:
    return {each.kernel for each in manifest.variants()} | {
        each.name for each in manifest.libraries() if not each.left_out
    }
