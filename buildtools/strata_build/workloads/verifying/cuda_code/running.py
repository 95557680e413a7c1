"""Runs a workload twice with the machine's own compiles and once with the wheel's, and gathers how they compared."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from strata_build.project import Project
from strata_build.workloads.jit_caches import empty_jit_caches
from strata_build.workloads.running import Workload, run_workload
from strata_build.workloads.verifying.cuda_code import watcher
from strata_build.workloads.verifying.cuda_code.own_builds import recipes_of
from strata_build.workloads.verifying.findings import RunFinding
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import Json
from strata_kernels.interop.toolkit import Toolkit
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.kinds import kind_named

_WORST_LAST = ("identical", "close", "differs")
_NO_RESULT = (
    "no result was seen after its CUDA code was loaded. The workload must print its tensors, move them to the CPU, "
    "or compare them with torch.testing.assert_close"
)


def verify_cuda_code(workload: Workload, manifest: Manifest, gpu: Device, project: Project | None) -> list[RunFinding]:
    arch = manifest.cell.arch
    if reason := _why_not(manifest, gpu):
        return [RunFinding("skipped", f"its CUDA code is not compared, since {reason}")]
    recipes = recipes_of(project, arch) if project else {}
    rows = [row for row in manifest.libraries() if not row.left_out]
    declared = {row.name for row in rows if kind_named(row.kind).is_library or row.loader == "import"}
    unjudged = declared - {recipe["name"] for recipe in recipes.values()}
    can_judge = any(row.name not in unjudged for row in rows)
    compared = _compare(workload, manifest, gpu, recipes) if can_judge else []
    findings = [replace(each, reference=arch.name) for each in compared if each.kernel not in unjudged]
    if unjudged:
        findings.append(RunFinding("skipped", f"{', '.join(sorted(unjudged))}: the sources need --project"))
    return findings or [RunFinding("skipped", _NO_RESULT)]


def _compare(workload: Workload, manifest: Manifest, gpu: Device, recipes: dict[str, Json]) -> list[RunFinding]:
    arch = manifest.cell.arch
    is_replayed = arch.number != gpu.number
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        results = Path(name)
        for role in watcher.ROLES:
            work = results / role
            work.mkdir()
            caches = results / ("wheel-caches" if role == watcher.WHEEL else "own-caches")
            env = empty_jit_caches(caches) | ({"STRATA_KERNELS_AS": arch.name} if is_replayed else {})
            env |= {"TORCH_EXTENSIONS_DIR": str(caches / "torch"), "TVM_FFI_CACHE_DIR": str(caches / "tvm-ffi")}
            if is_replayed and role != watcher.WHEEL:  # as PTX, which this GPU can run
                virtual = f"{arch.number // 10}.{arch.number % 10}+PTX"
                env |= {"TORCH_CUDA_ARCH_LIST": virtual, "TVM_FFI_CUDA_ARCH_LIST": f"{gpu.number / 10}"}
            arguments = {"cell_folder": manifest.folder, "folder": name, "role": role, "recipes": recipes}
            if status := run_workload(workload, work, watcher.__name__, arguments, env):
                whose = "the wheel's CUDA code" if role == watcher.WHEEL else "this machine's own compiles"
                return [RunFinding("failed", f"With {whose}, the workload ended with status {status}.")]
        return [each for log in sorted(results.glob("*.jsonl")) for each in _by_library(log)]


def _why_not(manifest: Manifest, gpu: Device) -> str | None:
    if gpu.is_simulated:
        return "the simulator cannot run it"
    if not Toolkit.of_machine("", None).real["bin/nvcc"]:
        return "this machine has no nvcc to give a reference"
    if manifest.has_compiler_runs and manifest.cell.arch.number != gpu.number:
        return f"what a program's own runs of nvcc give for {manifest.cell.arch} may not run on {gpu}"
    return None


def _by_library(log: Path) -> Iterator[RunFinding]:
    """Each library answers for every result that its process gave after taking it."""
    taken: list[str] = []
    results: defaultdict[str, list[RunFinding]] = defaultdict(list)
    for row in map(json.loads, log.read_bytes().splitlines()):
        if "took" in row:
            taken += [row["took"]] if row["took"] not in taken else []
        elif (finding := RunFinding(**row)).compared:
            for name in taken:
                results[name].append(finding)
        elif taken or finding.result != "skipped":
            yield finding
    for name, found in results.items():
        worst = max(found, key=lambda each: (_WORST_LAST.index(each.result), each.difference))
        yield replace(worst, kernel=name)
