"""`strata-build wheel`."""

import argparse
import json
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from strata_build.commands.arguments import asks_for_all, read_archs, read_platforms
from strata_build.errors import InputError
from strata_matrix import BUILD_PLATFORM, Cell, Platform, cells_for

if TYPE_CHECKING:
    from strata_build.project import Project


def run(args: argparse.Namespace) -> int:
    platforms = read_platforms(args.platform)
    read_archs(args.arch)
    cells_for((), args.cuda)
    if args.project and not args.project.exists() and args.project.name.lower().lstrip("sm_")[:1].isdigit():
        raise InputError(f"There is no project {args.project}. To name several archs, join them with commas.")

    # Imported only now, so that a wrong arch is refused at once.
    from strata_build.build import build_wheels
    from strata_build.project import SHIPPED_PROJECT, read_project
    from strata_build.project.releases import python_releases, torch_releases

    project = read_project(args.project or SHIPPED_PROJECT, platforms=platforms)
    cells = _asked_cells(args, project, platforms)
    try:
        torch = torch_releases(args.torch or ())
        python = python_releases(args.python or ())
    except ValueError as error:
        raise InputError(f"--torch or --python: {error}") from None
    project = replace(project, torch=torch or project.torch, python=python or project.python)
    if args.all_configs:
        project = replace(project, all_configs=True)
    built = build_wheels(
        project, cells, args.out, jobs=args.jobs, time_limit=args.timeout, scheduler=args.scheduler, platforms=platforms
    )
    for warning in built.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    wheels = list(map(str, built.wheels))
    print(json.dumps({"format": 1, **vars(built), "wheels": wheels}, indent=2) if args.json else "\n".join(wheels))
    return 0


def _asked_cells(args: argparse.Namespace, project: "Project", platforms: tuple[Platform, ...]) -> list[Cell]:
    from strata_build.project.reading import only_on

    if others := [each for each in platforms if each not in project.platforms]:
        raise project.error("cache.platforms", f"it leaves {others[0]} out. Add it there, or don't ask for it.")
    everything = asks_for_all(args.arch)
    archs = read_archs(args.arch, platforms or (project.platforms if args.project else (BUILD_PLATFORM,)))
    asked = cells_for(archs, None if everything else args.cuda)
    for cell in asked:
        if not {*cell.platforms} & {*(platforms or project.platforms)}:
            where = "--platform" if platforms else "`platforms` under [cache]"
            raise InputError(f"{only_on(cell)}. Add that to {where}, or don't ask for {cell.arch}.")
    cells = [cell for cell in asked if cell in project.cells and args.cuda in (None, cell.cuda.major)]
    unpublished = [cell for cell in asked if not any(cell.arch == built.arch for built in cells)]
    if not cells or (unpublished and not everything):
        raise project.error(
            "cache", f"`archs` or `cuda` leaves {unpublished[0]} out. Add it there, or don't ask for it."
        )
    return cells
