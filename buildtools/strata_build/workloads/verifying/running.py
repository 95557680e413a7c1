"""Runs a workload with one cell's wheel or with live compiles, and gathers how it compared with plain Triton."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from strata_build.workloads.running import Workload, run_workload
from strata_build.workloads.simulating.running import simulation_env
from strata_build.workloads.verifying.budget import Tally
from strata_build.workloads.verifying.findings import CellVerdict, RunFinding
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import Json
from strata_kernels.runtime.driver import Device
from strata_matrix import Arch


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


def verify(workload: Workload, manifest: Manifest | None, setting: Setting) -> CellVerdict:
    """With no manifest, it is live compiles that are verified."""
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
    if failure := _why_run_failed(status, manifest, findings):
        findings.append(RunFinding("failed", failure))
    return CellVerdict.of(held, findings, uncompared, setting.level)


def _held_by(manifest: Manifest) -> set[str]:
    return {each.kernel for each in manifest.variants()} | {
        each.name for each in manifest.libraries() if not each.left_out
    }


def _why_run_failed(status: int, manifest: Manifest | None, findings: list[RunFinding]) -> str | None:
    if status:
        return f"The workload ended with status {status}."
    if manifest and manifest.extensions and not manifest.variants():
        return (
            "Only Triton kernels can be compared, and this wheel has none. To check its extensions, install it and run "
            f"the project's own tests with STRATA_KERNELS_ACTIVATE={manifest.project} and STRATA_KERNELS_ON_MISS=error."
        )
    if not any(finding.compared for finding in findings):
        return (
            "No launch was compared. The workload must launch its Triton kernels on the GPU, run on Python "
            "3.11 or later without -I, -E or -S, and pass PYTHONPATH on to its child processes."
        )
    return None
