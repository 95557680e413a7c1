"""`strata-build verify`."""

import argparse
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from strata_build.commands.arguments import asks_for_all, read_archs
from strata_build.commands.cells import built_wheels, cell_wheel_at, unpacked, why_not_here
from strata_build.errors import InputError
from strata_build.project import Project, read_project
from strata_build.project.reading import project_if_any
from strata_build.release.wheel_files import DamagedWheelError, WheelFile
from strata_build.report.evidence import write_run
from strata_build.simulator.gpu import DRIVER_VERSION, USUAL_ARCH, why_not_simulated
from strata_build.workloads.running import Workload
from strata_build.workloads.simulating.running import card_for
from strata_build.workloads.verifying.findings import CellVerdict, RunFinding
from strata_build.workloads.verifying.running import Setting, verify
from strata_kernels.format.signature import Json
from strata_kernels.runtime import driver
from strata_kernels.runtime.discovery import canonical_name
from strata_kernels.runtime.selection import Selection
from strata_matrix import Arch, Cell, Target


@dataclass(frozen=True)
class _Bench:
    """Where the workload runs: on this machine's GPU, or with none, on a simulated card of each arch."""

    gpu: driver.Device | None
    project: Project | None
    launch_limit: float

    def __str__(self) -> str:
        return str(self.gpu or "the simulator")

    def why_not(self, arch: Arch) -> str | None:
        return (
            Target.parse(arch.triton_target).why_not(self.gpu.number, ptx=True) if self.gpu else why_not_simulated(arch)
        )

    def why_not_cell(self, cell: Cell) -> str | None:
        return why_not_here(cell, self.gpu) if self.gpu else why_not_simulated(cell.arch)

    def setting_for(self, arch: Arch, seconds: float) -> Setting:
        return Setting(arch, self.gpu or card_for(arch, self.project), seconds, self.launch_limit)


def run(args: argparse.Namespace) -> int:
    project = project_if_any(args.project)
    workload = Workload.of(args.command, project)
    has_gpu = not args.simulate and driver.native_archs()
    bench = _Bench(driver.device(0) if has_gpu else None, project, args.launch_limit)
    if not bench.gpu:
        print(f"{'As asked' if args.simulate else 'With no GPU'}, the cards are simulated.", file=sys.stderr)
    results = list((_verify_live if args.live else _verify_wheels)(args, workload, bench))
    ok = all(result["ok"] for result in results)
    if args.json:
        print(json.dumps({"format": 1, "ok": ok, "gpu": bench.gpu and bench.gpu.name, "cells": results}, indent=2))
    return 0 if ok else 1


def _verify_wheels(args: argparse.Namespace, workload: Workload, bench: _Bench) -> Iterator[Json]:
    # Each workload has a file of its own, so that their evidence adds up. A simulated run replaces no GPU's.
    name = f"verify-{hashlib.sha256(json.dumps(workload.command).encode()).hexdigest()[:8]}"
    name += "" if bench.gpu else "-simulated"
    for cell, wheel in _choose_wheels(args, bench):
        setting = bench.setting_for(cell.arch, args.budget)
        print(f"Verifying {wheel.path} ({cell}, {setting})", file=sys.stderr, flush=True)
        verdict = _verify(workload, wheel, setting, bench.project)
        evidence = write_run(wheel, name, verdict.levels)
        about = {"cell": cell.name, "wheel": str(wheel.path), "evidence": str(evidence)}
        yield about | _shown(args, cell.name, setting, verdict)


def _verify_live(args: argparse.Namespace, workload: Workload, bench: _Bench) -> Iterator[Json]:
    asked = read_archs(args.arch or [f"sm{(bench.gpu or USUAL_ARCH).number}"])
    if not asks_for_all(args.arch) and (refused := [arch for arch in asked if bench.why_not(arch)]):
        raise InputError(f"{refused[0]} cannot be verified on {bench}: {bench.why_not(refused[0])}.")
    for arch in (each for each in asked if not bench.why_not(each)):
        setting = bench.setting_for(arch, args.budget)
        yield {"arch": arch.name} | _shown(args, f"Live compiles for {arch}", setting, verify(workload, None, setting))


def _shown(args: argparse.Namespace, subject: str, setting: Setting, verdict: CellVerdict) -> Json:
    if not args.json:
        print("\n".join(_describe(f"{subject}, {setting}", setting.arch, verdict)), flush=True)
    return {"level": setting.level, "replayed": setting.level == "replayed", "ok": verdict.ok} | asdict(verdict)


def _choose_wheels(args: argparse.Namespace, bench: _Bench) -> list[tuple[Cell, WheelFile]]:
    archs = read_archs(args.arch) if args.arch else ()
    everything = asks_for_all(args.arch) or not (args.arch or bench.gpu)
    if args.wheel:
        cell, wheel = cell_wheel_at(args.wheel)
        if archs not in ((), (cell.arch,)) and not everything:
            raise InputError(f"{wheel} is for {cell.arch} alone. Leave --arch out, or use --project.")
        if reason := bench.why_not_cell(cell):
            raise InputError(f"{cell} cannot be verified on {bench}: {reason}.")
        return [(cell, wheel)]

    project = read_project(args.project)
    archs = read_archs(args.arch, project.platforms) if args.arch else ()
    if absent := [arch for arch in archs if not everything and all(cell.arch != arch for cell in project.cells)]:
        raise project.error("cache.archs", f"it leaves {absent[0]} out. Add it there, or don't ask for it.")
    numbers = [arch.number for arch in archs] or (bench.gpu and [bench.gpu.number])
    if not (asked := [cell for cell in project.cells if not numbers or cell.arch.number in numbers]):
        raise project.error(
            "cache.archs", f"no cell is for {bench}. To replay older ones, name them, or give --arch all."
        )
    reasons = {
        cell: f"{cell} cannot be verified on {bench}: {why}." for cell in asked if (why := bench.why_not_cell(cell))
    }
    runnable = [cell for cell in asked if cell not in reasons]
    for cell, reason in reasons.items():
        if not runnable or not (everything or any(each.arch == cell.arch for each in runnable)):
            raise InputError(reason)
        print(f"warning: {reason}", file=sys.stderr)
    return built_wheels(project, runnable)


def _verify(workload: Workload, wheel: WheelFile, setting: Setting, project: Project | None) -> CellVerdict:
    gpu = setting.device
    try:
        with unpacked(wheel) as manifest:
            # In the workload, such a variant would pass for one that the project left out.
            version = DRIVER_VERSION if gpu.is_simulated else driver.driver_version()
            selection = Selection(manifest, gpu, version, setting.level == "replayed")
            reasons = {each.label: selection.why_not(each) for each in manifest.variants()}
            reasons |= {each.label: selection.why_recalled(each) for each in manifest.libraries() if not each.left_out}
            for label, reason in reasons.items():
                if reason:
                    return CellVerdict([RunFinding("failed", f"{label} cannot run on {gpu}: {reason}.")], {}, [])
            is_its_own = project and canonical_name(project.name) == canonical_name(manifest.project)
            return verify(workload, manifest, setting, project if is_its_own else None)
    except DamagedWheelError as error:
        return CellVerdict([RunFinding("failed", str(error))], {}, [])


def _describe(title: str, arch: Arch, verdict: CellVerdict) -> Iterator[str]:
    results = Counter(finding.result for finding in verdict.findings if finding.compared)
    uncompared = verdict.launches_not_compared
    totals = f"Launches compared: {results.total()}. Not compared: {sum(uncompared.values())}."
    yield f"{title}: {'passed' if verdict.ok else 'FAILED'}. {totals}"
    for kernel in verdict.levels:
        own = [finding for finding in verdict.findings if finding.kernel == kernel and finding.compared]
        counts = ", ".join(f"{count} {result}" for result, count in Counter(each.result for each in own).items())
        if close := [finding for finding in own if finding.result == "close"]:
            widest = max(close, key=lambda finding: finding.difference)
            counts += (
                f" (within {widest.difference:.1e} of the largest value; allowed: {widest.allowed:.1e} and a step)"
            )
        if counts and kernel in uncompared:
            counts += f", and {uncompared[kernel]} not compared"
        if products := sorted({finding.products for finding in own if finding.products}):
            counts += f"; on {' and '.join(products)}"
        yield f"  {kernel}: {counts or 'not compared'}"
    notes = [f"{each.result}: {each.detail}" for each in verdict.findings if each.result == "left out"]
    for each in verdict.findings:
        if each.result in ("skipped", "close") and each.detail:
            subject = f"{each.kernel}: " if each.kernel else ""
            notes.append(f"{'skipped' if each.result == 'skipped' else 'note'}: {subject}{each.detail}.")
        if each.compared and each.reference != arch.name:
            notes.append(
                f"note: {each.kernel}: plain Triton cannot compile it for {arch}, so the reference is its code "
                f"for {each.reference}."
            )
    if verdict.not_compared:
        notes.append(f"not compared: {', '.join(verdict.not_compared)}")
    for each in verdict.findings:
        if each.is_failure:
            notes.append(f"{each.result}: {f'{each.variant}: ' if each.variant else ''}{each.detail}")
    yield from (f"  {note}".replace("\n", "\n  ") for note in dict.fromkeys(notes))
