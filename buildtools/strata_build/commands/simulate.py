"""`strata-build simulate`."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from strata_build.commands import cuda_lines
from strata_build.commands.arguments import asks_for_all, read_archs
from strata_build.commands.cells import built_wheels, cell_wheel_at, unpacked
from strata_build.errors import InputError
from strata_build.project import Project, read_project
from strata_build.project.files import find_settings
from strata_build.project.reading import project_if_any
from strata_build.release.wheel_files import WheelFile
from strata_build.simulator.gpu import SIMULATED_ARCHS, USUAL_ARCH, why_not_simulated
from strata_build.simulator.options import Options
from strata_build.workloads.running import Workload
from strata_build.workloads.simulating.running import SimulatedRun, card_for, simulate
from strata_kernels.audit.text import counted
from strata_matrix import Arch


def run(args: argparse.Namespace) -> int:
    project = _project_of(args)
    workload = Workload.of(args.command, project)
    options = Options(checks=not args.no_race_checks, seconds=args.launch_limit)
    results = []
    for arch, wheel in _choose(args, project):
        card = card_for(arch, project)
        title = f"{wheel.cell if wheel else arch}, simulated as the {card.name}"
        print(f"Running {wheel.path if wheel else 'the installed wheels and live compiles'} ({title})", file=sys.stderr)
        with unpacked(wheel) if wheel else contextlib.nullcontext() as manifest:
            result = simulate(workload, card, options, manifest, keeps_stdout=not args.json)
            faults = result.findings.faults
            if project and manifest:
                faults[:] = [cuda_lines.with_lines(each, project, manifest) for each in dict.fromkeys(faults)]
        about = {"arch": arch.name, "card": card.name, "wheel": wheel and str(wheel.path), "status": result.status}
        results.append(about | {"ok": result.ok} | asdict(result.findings))
        print("\n".join(_describe(title, result)), file=sys.stderr, flush=True)
    ok = all(each["ok"] for each in results)
    if args.json:
        print(json.dumps({"format": 1, "ok": ok, "runs": results}, indent=2))
    return 0 if ok else 1


def _project_of(args: argparse.Namespace) -> Project | None:
    if args.wheel:  # nothing is built, so its recordings need not exist
        return project_if_any(Path())
    return read_project(args.project or Path()) if args.project or find_settings(Path()) else None


def _choose(args: argparse.Namespace, project: Project | None) -> list[tuple[Arch, WheelFile | None]]:
    if args.wheel:
        cell, wheel = cell_wheel_at(args.wheel)
        if args.arch and not asks_for_all(args.arch) and read_archs(args.arch) != (cell.arch,):
            raise InputError(f"{wheel} is for {cell.arch} alone. Leave --arch out, or use --project.")
        return [(arch, wheel) for arch in _archs(None, [cell.arch])]
    if not project:
        return [(arch, None) for arch in _archs(args.arch, list(SIMULATED_ARCHS))]
    published = list(dict.fromkeys(cell.arch for cell in project.cells))
    archs = _archs(args.arch, published)
    if absent := [arch for arch in archs if arch not in published]:
        raise project.error("cache.archs", f"it leaves {absent[0]} out. Add it there, or don't ask for it.")
    # Of an arch's cells, a current driver gets the one for the newer CUDA.
    cells = [cell for cell in project.cells if cell.arch in archs]
    return list({cell.arch: wheel for cell, wheel in built_wheels(project, cells)}.items())


def _archs(written: list[str] | None, offered: list[Arch]) -> list[Arch]:
    simulated = [arch for arch in offered if arch in SIMULATED_ARCHS] or offered
    if asks_for_all(written):
        archs = simulated
    else:
        archs = list(read_archs(written)) if written else [USUAL_ARCH if USUAL_ARCH in offered else simulated[0]]
    for arch in archs:
        if reason := why_not_simulated(arch):
            raise InputError(
                f"{arch} cannot be simulated: {reason}. Choose from {', '.join(map(str, SIMULATED_ARCHS))}."
            )
    return archs


def _describe(title: str, result: SimulatedRun) -> Iterator[str]:
    found = result.findings
    ran = f"{counted(sum(found.launches.values()), 'launch', 'launches')} of {counted(len(found.launches), 'kernel')}"
    yield f"{title}: {'passed' if result.ok else 'FAILED'}. {ran} ran to the end."
    yield from (f"  compiled live: {why}" for why in found.misses)
    yield from (f"  skipped: {each}. Use smaller inputs, or a larger --launch-limit." for each in found.skipped)
    yield from (f"  refused: {each}" for each in found.refusals)
    yield from (f"  fault: {each}".replace("\n", "\n  ") for each in found.faults)
    if result.status:
        yield f"  The workload ended with status {result.status}."
    elif not (found.launches or found.faults or found.skipped or found.refusals):
        yield (
            "  No kernel was launched. The workload must run on Python 3.11 or later without -I, -E or -S, and pass "
            "PYTHONPATH on to its child processes."
        )
