"""A cell's wheel, and the main wheel whose extras name the cells."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from strata_build.compiling.tools import Tools
from strata_build.project import Project
from strata_build.wheels.provenance import packaging_toolchain
from strata_build.wheels.setuptools_runner import Wheel, run_setuptools
from strata_kernels.format.entries import Library
from strata_kernels.runtime.discovery import VERSION_FILE, project_folder
from strata_matrix import Cell, Platform

# The first runtime that reads the manifest format that we write.
RUNTIME = "strata-kernels>=0.2.0"


def extras(project: str, version: str, cells: Iterable[Cell]) -> dict[str, list[str]]:
    """`sm75` is every cell of that arch, `sm75-cu13` is one, and `all` is all."""
    found: dict[str, list[str]] = {}
    pins = {cell: f"{project}-{cell}=={version}" for cell in cells}
    for cell, pin in pins.items():
        found.setdefault(cell.arch.name, []).append(pin)
        found[cell.name] = [pin]
    return found | {"all": list(pins.values())}


def cell_wheel(
    project: Project,
    cell: Cell,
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
    return _data_wheel(project, metadata, data, made_by, cell.platform, cell.platform.wheel_tag, tools)


def top_wheel(project: Project, tools: Tools) -> Wheel:
    metadata = {
        "name": project.name,
        "description": project.description or f"Precompiled GPU kernels. Install {project.name}[sm75] for your arch",
        "install_requires": [RUNTIME],
        "extras_require": extras(project.name, project.version, project.cells),
    }
    data = {VERSION_FILE: f"{project.version}\n".encode()}
    platform = project.cells[0].platform
    return _data_wheel(project, metadata, data, packaging_toolchain(platform), platform, "any", tools, _finder(project))


def _finder(project: Project) -> dict[str, bytes]:
    """A .pth file that makes the declared extensions importable. It imports nothing until one of them is."""
    if not (names := tuple(extension.name for extension in project.extensions)):
        return {}
    find = (
        f"__import__('strata_kernels.runtime.extensions.loading', fromlist=['*']).find_declared({project.name!r}, name)"
    )
    find_spec = f"lambda self, name, *others, **options: {find} if name in {names!r} else None"
    line = f"import sys; sys.meta_path.append(type('StrataFinder', (), {{'find_spec': {find_spec}}})())\n"
    return {f"{project_folder(project.name).replace('/', '-')}.pth": line.encode()}


def _data_wheel(
    project: Project,
    metadata: dict[str, Any],
    data: Mapping[str, bytes],
    made_by: dict[str, str],
    platform: Platform,
    tag: str,
    tools: Tools,
    at_top: Mapping[str, bytes] = {},
) -> Wheel:
    metadata |= {"version": project.version, "python_requires": ">=3.11"}
    metadata |= {"long_description": metadata["description"], "long_description_content_type": "text/plain"}
    if project.license:
        metadata["license_expression"] = project.license
    tree = {f"data/{project_folder(project.name)}/{name}": content for name, content in data.items()}
    tree |= {f"data/{name}": content for name, content in at_top.items()}
    tree["setup.py"] = Path(__file__).with_name("data_setup.py").read_bytes()
    tree["wheel.json"] = json.dumps({"platform": tag, "metadata": metadata, "toolchain": made_by}).encode()
    return run_setuptools(tree, platform, tools)
