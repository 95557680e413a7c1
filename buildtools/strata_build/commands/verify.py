"""`strata-build verify`."""

import argparse
import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict

from packaging.version import Version

from strata_build.build import build_wheels
from strata_build.commands.arguments import asks_for_all, read_archs
from strata_build.commands.cells import cell_wheel_at, first_gpu, unpacked, why_not_here
from strata_build.errors import InputError
from strata_build.project import Project, read_project
from strata_build.project.reading import project_if_any
from strata_build.release.wheel_files import DamagedWheelError, WheelFile, find_wheels
from strata_build.report.evidence import write_run
from strata_build.workloads.running import Workload
from strata_build.workloads.verifying.findings import CellVerdict, RunFinding
from strata_build.workloads.verifying.running import verify_cell, verify_live
from strata_kernels.format.signature import Json
from strata_kernels.runtime import driver
from strata_kernels.runtime.selection import Selection
from strata_matrix import Arch, Cell, Platform, Target, this_platform


def run(args: argparse.Namespace) -> int:
    workload = Workload.of(args.command, project_if_any(args.project))
    gpu = first_gpu("Verifying")
    if args.live:
        return _run_live(args, workload, gpu)
    wheels = _choose_wheels(args, gpu)
    # Each workload has a file of its own, so that their evidence adds up.
    name = f"verify-{hashlib.sha256(json.dumps(workload.command).encode()).hexdigest()[:8]}"
    cells = []
    for cell, wheel in wheels:
        replayed = cell.arch.number != gpu.number
        title = f"{cell}, {'replayed' if replayed else 'native'} on {gpu.name}"
        print(f"Verifying {wheel.path} ({title})", file=sys.stderr, flush=True)
        verdict = _verify(workload, args.budget, wheel, gpu, replayed=replayed)
        evidence = write_run(wheel, name, verdict.levels)
        about = {"cell": cell.name, "wheel": str(wheel.path), "replayed": replayed, "evidence": str(evidence)}
        cells.append(about | {"ok": verdict.ok} | asdict(verdict))
        if not args.json:
            print("\n".join(_describe(title, cell.arch, verdict)), flush=True)
    return _finish(args, gpu, cells)


def _run_live(args: argparse.Namespace, workload: Workload, gpu: driver.Device) -> int:
    everything = asks_for_all(args.arch)
    asked = read_archs(args.arch or [f"sm{gpu.number}"])
    reasons = {arch: Target.parse(arch.triton_target).why_not(gpu.number, ptx=True) for arch in asked}
    if not everything and (refused := [arch for arch in asked if reasons[arch]]):
        raise InputError(f"{refused[0]} cannot be verified on {gpu}: {reasons[refused[0]]}.")
    results = []
    for arch in (each for each in asked if not reasons[each]):
        replayed = arch.number != gpu.number
        title = f"Live compiles for {arch}, {'replayed' if replayed else 'native'} on {gpu.name}"
        verdict = verify_live(workload, arch if replayed else None, args.budget)
        results.append({"arch": arch.name, "replayed": replayed, "ok": verdict.ok} | asdict(verdict))
        if not args.json:
            print("\n".join(_describe(title, arch, verdict)), flush=True)
    return _finish(args, gpu, results)


def _finish(args: argparse.Namespace, gpu: driver.Device, cells: list[Json]) -> int:
    ok = all(cell["ok"] for cell in cells)
    if args.json:
        print(json.dumps({"format": 1, "ok": ok, "gpu": gpu.name, "cells": cells}, indent=2))
    return 0 if ok else 1


def _choose_wheels(args: argparse.Namespace, gpu: driver.Device) -> list[tuple[Cell, WheelFile]]:
    archs = read_archs(args.arch) if args.arch else ()
    everything = asks_for_all(args.arch)
    if args.wheel:
        cell, wheel = cell_wheel_at(args.wheel)
        if archs not in ((), (cell.arch,)) and not everything:
            raise InputError(f"{wheel} is for {cell.arch} alone. Leave --arch out, or use --project.")
        if reason := why_not_here(cell, gpu):
            raise InputError(f"{cell} cannot be verified on {gpu}: {reason}.")
        return [(cell, wheel)]

    project = read_project(args.project)
    archs = read_archs(args.arch, project.platforms) if args.arch else ()
    if absent := [arch for arch in archs if not everything and all(cell.arch != arch for cell in project.cells)]:
        raise project.error("cache.archs", f"it leaves {absent[0]} out. Add it there, or don't ask for it.")
    asked = [cell for cell in project.cells if (cell.arch in archs if archs else cell.arch.number == gpu.number)]
    if not asked:
        raise project.error(
            "cache.archs", f"no cell is for {gpu}. To replay older ones, name them, or give --arch all."
        )
    reasons = {
        cell: f"{cell} cannot be verified on {gpu}: {why}." for cell in asked if (why := why_not_here(cell, gpu))
    }
    runnable = [cell for cell in asked if cell not in reasons]
    for cell, reason in reasons.items():
        if not runnable or not (everything or any(each.arch == cell.arch for each in runnable)):
            raise InputError(reason)
        print(f"warning: {reason}", file=sys.stderr)
    return _built_wheels(project, runnable)


def _built_wheels(project: Project, cells: list[Cell]) -> list[tuple[Cell, WheelFile]]:
    """Those in dist are the ones that get published, so only an arch with none there is built."""
    dist = project.folder / "dist"
    release = (project.name, Version(project.version))

    def host(cell: Cell) -> Platform:
        """This machine's platform, or else one whose images can be replayed here."""
        published = [each for each in cell.platforms if each in project.platforms]
        return next((each for each in published if each.name == this_platform()), published[0])

    def held() -> list[tuple[Cell, WheelFile]]:
        wheels = [wheel for wheel in find_wheels(dist.glob("*.whl")) if (wheel.project, wheel.version) == release]
        return [
            (cell, wheel) for cell in cells for wheel in wheels if wheel.cell == cell and wheel.platform == host(cell)
        ]

    have: set[Arch] = {cell.arch for cell, _ in held()}
    if missing := [cell for cell in cells if cell.arch not in have]:
        for warning in build_wheels(project, missing, dist).warnings:
            print(f"warning: {warning}", file=sys.stderr)
    wheels = held()
    for cell in (cell for cell in cells if cell not in dict(wheels)):
        print(f"warning: {cell} is not verified, since {dist} has no wheel for it.", file=sys.stderr)
    return wheels


def _verify(workload: Workload, seconds: float, wheel: WheelFile, gpu: driver.Device, *, replayed: bool) -> CellVerdict:
    try:
        with unpacked(wheel) as manifest:
            # In the workload, such a variant would pass for one that the project left out.
            selection = Selection(manifest, gpu, driver.driver_version(), replayed)
            reasons = {each.label: selection.why_not(each) for each in manifest.variants()}
            reasons |= {each.label: selection.why_recalled(each) for each in manifest.libraries() if not each.left_out}
            for label, reason in reasons.items():
                if reason:
                    return CellVerdict([RunFinding("failed", f"{label} cannot run on {gpu}: {reason}.")], {}, [])
            return verify_cell(workload, manifest, replayed=replayed, seconds=seconds)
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
            notes.append(f"{'skipped' if each.result == 'skipped' else 'note'}: {each.kernel}: {each.detail}.")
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
    yield from (f"  {note}" for note in dict.fromkeys(notes))
