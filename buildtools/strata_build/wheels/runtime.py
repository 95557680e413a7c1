"""The strata-kernels wheel itself, with its launcher compiled by the locked host compiler."""

import json
from pathlib import Path

from strata_build.compilers.tools import Tools, local_tools
from strata_build.execution.lending import PACKAGES
from strata_build.store.files import write_atomically
from strata_build.wheels.launcher import compile_launcher, launcher_name
from strata_build.wheels.provenance import host_toolchain
from strata_build.wheels.setuptools_runner import Wheel, run_setuptools
from strata_matrix import BUILD_PLATFORM, Platform

LAUNCHER = launcher_name(BUILD_PLATFORM)
REUSABLE_WORKFLOW = ".github/workflows/kernels.yml"
_OUTER_FOLDERS = {"strata_matrix": "matrix", "strata_kernels": "kernels", "strata_build": "buildtools"}
# setup.py copies these into the package, so that an installed strata-build makes the same wheel as a checkout.
_ROOT_FILES = ("pyproject.toml", "setup.py", "README.md", "strata_kernels.pth", REUSABLE_WORKFLOW)
_ROOT_COPY = PACKAGES["strata_build"] / "_root"


def root_folder() -> Path:
    return _ROOT_COPY if _ROOT_COPY.is_dir() else PACKAGES["strata_build"].parents[1]


def source_tree() -> dict[str, bytes]:
    tree = {name: (root_folder() / name).read_bytes() for name in _ROOT_FILES}
    for package, folder in PACKAGES.items():
        for path in folder.rglob("*"):
            relative = path.relative_to(folder)
            if path.is_file() and path.suffix not in (".so", ".pyd", ".pyc") and relative.parts[0] != _ROOT_COPY.name:
                tree[f"{_OUTER_FOLDERS[package]}/{package}/{relative}"] = path.read_bytes()
    return tree


def runtime_wheel(platform: Platform, tools: Tools) -> Wheel:
    launcher = f"compiled/{Path(launcher_name(platform)).name}"
    variables = {"STRATA_LAUNCHER": launcher, "STRATA_TOOLCHAIN": json.dumps(host_toolchain(platform))}
    tree = source_tree() | {launcher: compile_launcher(platform, tools)}
    return run_setuptools(tree, tools, options=("--plat-name", platform.wheel_tag), variables=variables)


def write_launcher(platform: Platform, path: Path) -> None:
    """The launcher alone, for a checkout, or for an install on a machine that cannot compile it."""
    with local_tools() as tools:
        write_atomically({path: compile_launcher(platform, tools)})
