"""The arch wheels of a release that a folder holds, and the main wheel for them."""

from pathlib import Path

from packaging.version import Version

from strata_build.compilers.tools import local_tools
from strata_build.errors import BuildError, InputError
from strata_build.project import Project
from strata_build.project.extras import extras_without_wheels
from strata_build.release.wheel_files import find_wheels
from strata_build.store.files import locked_folder, write_atomically
from strata_build.wheels.caches import top_wheel
from strata_matrix import Cell, Platform


def held_in(folder: Path, project: Project) -> set[tuple[Cell, Platform]]:
    named = folder.glob(f"{project.name.replace('-', '_')}_sm*-*-*-*-*.whl")
    own = [
        each for each in find_wheels(named) if (each.project, each.version) == (project.name, Version(project.version))
    ]
    return {(each.cell, each.platform) for each in own if each.cell and each.platform}


def gather(project: Project, folder: Path) -> Path:
    """Writes the main wheel of a whole release, whose cells may have been built on several machines."""
    if problem := next(extras_without_wheels(project), None):
        raise InputError(problem)
    with locked_folder(folder), local_tools() as tools:
        held = held_in(folder, project)
        for cell in project.cells:
            for platform in project.platforms:
                if platform in cell.platforms and (cell, platform) not in held:
                    raise BuildError(
                        f"{folder} has no wheel of {project.name} {project.version} for {cell} on {platform}. Build "
                        "it, or leave it out of `archs`, `cuda` or `platforms` in the project's settings.",
                        command=f"strata-build wheel . --arch {cell.arch}",
                    )
        wheel = top_wheel(project, held, tools)
        write_atomically({folder / wheel.name: wheel.data})
    return folder / wheel.name
