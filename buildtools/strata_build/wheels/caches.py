"""A cell's wheel, and the main wheel whose extras name the cells."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from strata_build.compilers.tools import Tools
from strata_build.project import SHIPPED_PROJECT, Project
from strata_build.project.extras import SAME_VERSION
from strata_build.wheels.provenance import packaging_toolchain
from strata_build.wheels.setuptools_runner import Wheel, run_setuptools
from strata_build.wheels.start_up import start_up_files
from strata_kernels import IS_ON_PYPI
from strata_kernels.format.entries import Library
from strata_kernels.runtime.discovery import VERSION_FILE, project_folder
from strata_matrix import PLATFORMS, Cell, Platform

# The first runtime that reads the manifest format that we write.
RUNTIME = "strata-kernels>=0.3.0"
# PyPI refuses a wheel that has this classifier.
NOT_FOR_PYPI = "Private :: Do Not Upload"


def extras(
    project: str, version: str, cells: Iterable[Cell], platforms: Sequence[Platform] = ()
) -> dict[str, list[str]]:
    """`sm75` is every cell of that arch, `sm75-cu13` is one, and `all` is all that the installing platform has.

    By default, the platforms are the fewest that have these cells, or every one if that is several.
    """
    found: dict[str, list[str]] = {"all": []}
    cells = list(cells)
    if not platforms:
        homes = {cell.platform for cell in cells}
        platforms = list(homes if len(homes) == 1 else PLATFORMS.values())
    for cell in cells:
        pin = f"{project}-{cell}=={version}"
        # An arch that is asked for by name has no marker: installing nothing would pass for success.
        found.setdefault(cell.arch.name, []).append(pin)
        found[cell.name] = [pin]
        having = [each for each in cell.platforms if each in platforms]
        marker = " or ".join(each.marker for each in having)
        found["all"].append(pin if len(having) == len(platforms) else f"{pin}; {marker}")
    found["all"] = found.pop("all")
    return found


def cell_wheel(
    project: Project,
    cell: Cell,
    platform: Platform,
    files: Mapping[str, bytes],
    libraries: list[Library],
    made_by: dict[str, str],
    tools: Tools,
) -> Wheel:
    sonames = {soname for library in libraries for soname in library.needed}
    majors = {
        entry["package"]: int(soname.rpartition(".")[2])
        for soname in sonames
        if (entry := cell.cuda.library_of(soname))
    }
    # By major alone, because torch pins these exactly.
    needed = sorted(f"{name}>={major},<{major + 1}" for name, major in majors.items() if name)
    metadata = {
        "name": f"{project.name}-{cell}",
        "description": f"The kernels of {project.name}, compiled for {cell.arch} with CUDA {cell.cuda.major}",
        "install_requires": [RUNTIME, *needed, *project.dependencies],
    }
    data = {f"{cell}/{name}": content for name, content in files.items()}
    return _data_wheel(project, metadata, data, made_by, platform.wheel_tag, tools)


def top_wheel(project: Project, held: Collection[tuple[Cell, Platform]], tools: Tools) -> Wheel:
    """Its extras name the cells whose wheels are `held`, so that each of them can be installed."""
    cells = [cell for cell in project.cells if any(cell == each for each, _ in held)]
    platforms = [platform for platform in PLATFORMS.values() if any(platform == each for _, each in held)]
    named = extras(project.name, project.version, cells, platforms)
    if package := project.package:
        named[SAME_VERSION] = [] if project.stated_version else [f"{package.name}=={package.version}"]
    metadata = {
        "name": project.name,
        "description": project.description or f"Precompiled GPU kernels. Install {project.name}[sm75] for your arch",
        "install_requires": [RUNTIME],
        "extras_require": named,
        "platforms": [each.name for each in platforms],  # which the set check expects
    }
    data = {VERSION_FILE: f"{project.version}\n".encode()}
    return _data_wheel(project, metadata, data, packaging_toolchain(), "any", tools, start_up_files(project))


def _data_wheel(
    project: Project,
    metadata: dict[str, Any],
    data: Mapping[str, bytes],
    made_by: dict[str, str],
    tag: str,
    tools: Tools,
    at_top: Mapping[str, bytes] = {},
) -> Wheel:
    metadata |= {"version": project.version, "python_requires": ">=3.11"}
    metadata |= {"long_description": metadata["description"], "long_description_content_type": "text/plain"}
    if not IS_ON_PYPI and project.folder != SHIPPED_PROJECT:
        metadata["classifiers"] = [NOT_FOR_PYPI]
    if project.license:
        metadata["license_expression"] = project.license
    tree = {f"data/{project_folder(project.name)}/{name}": content for name, content in data.items()}
    tree |= {f"data/{name}": content for name, content in at_top.items()}
    tree["setup.py"] = Path(__file__).with_name("data_setup.py").read_bytes()
    tree["wheel.json"] = json.dumps({"platform": tag, "metadata": metadata, "toolchain": made_by}).encode()
    return run_setuptools(tree, tools)
