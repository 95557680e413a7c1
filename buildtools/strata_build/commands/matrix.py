"""`strata-build matrix`."""

import argparse
import json

from strata_build.commands.arguments import read_archs, read_platforms
from strata_matrix import ARCHS, CUDAS, CURRENT_TRITON, PLATFORMS, Cell, cells_for, why_no_cell


def run(args: argparse.Namespace) -> int:
    cells_for((), args.cuda)
    platforms = read_platforms(args.platform)
    archs = read_archs(args.arch, platforms) if args.arch else ARCHS
    pairs = [Cell(arch, cuda) for arch in archs for cuda in CUDAS if args.cuda in (None, cuda.major)]
    about: dict[str, object] = {}
    if args.project:
        from strata_build.project import read_project
        from strata_build.project.recordings import read_recording
        from strata_build.workloads.simulating.running import verifiable_archs

        project = read_project(args.project, platforms=platforms)
        pairs = [pair for pair in pairs if pair in project.cells]
        platforms = platforms or project.platforms
        recording = read_recording(project.recordings)
        simulated = [arch.name for arch in verifiable_archs(project, recording) if any(arch in pair for pair in pairs)]
        about = {"is_recorded": recording.has_kernels, "simulated_archs": simulated}
    hosts = {
        pair: [str(each) for each in pair.platforms if each in (platforms or PLATFORMS.values())] for pair in pairs
    }
    elsewhere = f"{' or '.join(map(str, platforms))} has no such GPU"
    absent = {pair.name: why_no_cell(*pair) or elsewhere for pair in pairs if why_no_cell(*pair) or not hosts[pair]}
    cells = [
        {
            "cell": cell.name,
            "arch": cell.arch.name,
            "family": cell.arch.family,
            "cuda": str(cell.cuda.version),
            "driver_floor": str(cell.driver_floor),
            "shared_limit": cell.arch.shared_limit,
            "triton": [version for version in (cell.arch.matmul_triton, CURRENT_TRITON) if version],
            "ptxas": str(cell.cuda.ptxas),
            "platforms": hosts[cell],
        }
        for cell in pairs
        if cell.name not in absent
    ]
    if args.json:
        print(json.dumps({"cells": cells, "absent": absent, **about}, indent=2))
    else:
        row = "{cell:<12}{family:<11}{cuda:<6}{driver_floor:<13}{shared_limit:<14}{:<10}{}"
        titles = {"cuda": "CUDA", "driver_floor": "driver from", "shared_limit": "shared bytes"}
        print(row.format("Triton", "platforms", cell="cell", family="family", **titles))
        for cell in cells:
            print(row.format(", ".join(cell["triton"]), " ".join(cell["platforms"]), **cell))  # type: ignore[arg-type]
        for name, reason in absent.items():
            print(f"no {name}: {reason}")
    if not cells:
        cells_for(archs, args.cuda)  # refuses, and names the nearest cell
    return 0
