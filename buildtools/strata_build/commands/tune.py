"""`strata-build tune`."""

import argparse
import contextlib
import json
import os
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from strata_build.build import build_wheels
from strata_build.commands.cells import cell_wheel_at, first_gpu, unpacked, why_not_here
from strata_build.errors import BuildError, InputError
from strata_build.project import read_project
from strata_build.project.reading import project_if_any
from strata_build.project.tuning import read_winners
from strata_build.store.files import write_atomically
from strata_build.workloads.running import Workload, run_workload
from strata_kernels.format.entries import label, show_values, tuning_id
from strata_kernels.format.signature import Json, canonical, parse_signature
from strata_kernels.format.tuning import Winner, format_winners
from strata_kernels.runtime import driver
from strata_matrix import BUILD_PLATFORM


def run(args: argparse.Namespace) -> int:
    workload = Workload.of(args.command, project_if_any(args.project))
    kept = read_winners([args.out] if args.out.exists() else [])
    if os.environ.get("STRATA_KERNELS_AS"):
        raise InputError("Only native timings count as tuning. Unset STRATA_KERNELS_AS, and tune on the card itself.")
    gpu = first_gpu("Tuning")
    with tempfile.TemporaryDirectory(prefix="strata-") as name, contextlib.ExitStack() as stack:
        work = Path(name)
        cell, wheel = cell_wheel_at(args.wheel or _build(args.project, gpu, work))
        if cell.arch.number != gpu.number:
            raise InputError(f"The wheel is for {cell.arch}, and {gpu} is not. Only native timings count.")
        manifest = stack.enter_context(unpacked(wheel))
        timings = work / "timings.jsonl"
        timings.touch()
        arguments = {"cell_folder": manifest.folder, "timings": str(timings)}
        status = run_workload(workload, work, "strata_build.workloads.tuner", arguments)
        winners = _winners(manifest.cell.arch.name, list(map(json.loads, timings.read_bytes().splitlines())))
    if winners:
        write_atomically({args.out.resolve(): format_winners([*kept, *winners])})
    if args.json:
        print(json.dumps([winner.as_json() for winner in winners], indent=2))
    else:
        for winner in winners:
            without = winner.without and f", without {winner.without}"
            print(
                f"{label(winner.kernel, winner.key)}: {show_values(winner.config)}{without} ({winner.microseconds} µs)"
            )
    if status:
        raise BuildError(f"The workload ended with status {status}. What was timed until then is kept.")
    if not winners:
        raise BuildError(
            "No launch had two configs to choose between. A wheel must be built with --all-configs, and a launch "
            "through cache.kernel needs a function for its grid."
        )
    if not args.json:
        print(f"Wrote {args.out}. List it under [cache] as tuning = [{json.dumps(args.out.name)}], and build again.")
    return 0


def _build(folder: Path, gpu: driver.Device, work: Path) -> Path:
    project = replace(read_project(folder), all_configs=True, tuning=())
    cells = [cell for cell in project.cells if cell.arch.number == gpu.number]
    if not (loadable := [cell for cell in cells if not why_not_here(cell, gpu)]):
        raise project.error("cache.archs", f"no cell is for {gpu} with this driver. Tune on a card that has one.")
    return build_wheels(project, loadable[-1:], work / "dist", platforms=[BUILD_PLATFORM]).wheels[0]


def _winners(arch: str, rows: list[Json]) -> list[Winner]:
    """For each launch, the config with the least total time over the shapes on which it was seen."""
    groups: defaultdict[str, list[Json]] = defaultdict(list)
    for row in rows:
        row["signature"] = parse_signature(row["signature"])
        groups[tuning_id(row["kernel"], row["constants"], row["signature"], row["key"])].append(row)
    winners = []
    for group in groups.values():
        times: defaultdict[str, list[float]] = defaultdict(list)
        for config, without, microseconds in (each for row in group for each in row["times"]):
            times[canonical([config, without])].append(microseconds)
        best = min(times, key=lambda config: (-len(times[config]), sum(times[config])))
        about = {name: value for name, value in group[0].items() if name != "times"}
        mean = round(sum(times[best]) / len(times[best]), 2)
        config, without = json.loads(best)
        winners.append(Winner(arch=arch, config=config, microseconds=mean, without=without, **about))
    return winners
