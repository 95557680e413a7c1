"""Runs a user's command so that every Python process in it starts by importing one of our modules."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from strata_build.errors import InputError
from strata_build.execution.lending import lend_packages
from strata_build.project import Project
from strata_kernels.activation import on_import
from strata_kernels.format.signature import Arguments

# The other variables of ours would activate or replay something besides what the hook does.
_PASSED_ON = tuple(
    f"STRATA_KERNELS_{name}"
    for name in ("ALLOW_UNKNOWN", "SM_COUNT", "CACHE", "CACHE_SIZE", "JOBS", "LIVE", "TIMEOUT", "TUNE", "VOLTA_TRITON")
)
_SITE = """\
import importlib.machinery, importlib.util, json, os, sys

_here = os.path.dirname(__file__)
with open(os.path.join(_here, "hook.json"), "rb") as _file:
    _module, _arguments = json.load(_file)
if sys.version_info >= (3, 11):
    importlib.import_module(_module).install(**_arguments)
# The environment's own sitecustomize, which this one hides.
_own = importlib.machinery.PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != _here])
if _own:
    _own.loader.exec_module(importlib.util.module_from_spec(_own))
"""


@dataclass(frozen=True)
class Workload:
    command: Sequence[str]
    folder: Path = Path()  # where it runs
    import_paths: Sequence[Path] = ()

    @classmethod
    def of(cls, given: Sequence[str], project: Project | None) -> "Workload":
        """The given command, or else the project's. Either imports the kernels from where a build does."""
        paths = project.import_paths if project else ()
        if given or not project:
            workload = cls(given, import_paths=paths)
        else:
            # It means the environment that strata-build is in, which need not be the first on PATH.
            is_python = project.workload[:1] == ("python",)
            command = (sys.executable, *project.workload[1:]) if is_python else project.workload
            workload = cls(command, project.folder, paths)
        workload._check()
        return workload

    def _check(self) -> None:
        if not self.command:
            raise InputError(
                "No workload given. Set `workload` in the project's settings, or end the command with one, such as: "
                "-- python workload.py"
            )
        program = self.command[0]
        if not shutil.which(self.folder.absolute() / program if os.sep in program else program):
            hint = f"Write: -- python {program}" if program.endswith(".py") else "Check its name and PATH."
            raise InputError(f"{program} is not a program that can be run. {hint}")


def run_workload(
    workload: Workload,
    work: Path,
    hook: str,
    arguments: Arguments,
    env: Mapping[str, str] = {},
    out: TextIO | None = None,
) -> int:
    """Each process calls `install(**arguments)` of the module `hook`. Its output goes to `out`, or to our stderr."""
    lent = lend_packages(work)
    (lent / "sitecustomize.py").write_text(_SITE, encoding="utf-8")
    (lent / "hook.json").write_text(json.dumps([hook, arguments]), encoding="utf-8")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_ON or not name.startswith("STRATA_KERNELS_")
    }
    paths = [lent, *workload.import_paths, os.environ.get("PYTHONPATH")]
    own = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), on_import.SWITCH: "0"}
    whole = {**inherited, **env, **own}
    return subprocess.run(workload.command, cwd=workload.folder, env=whole, stdout=out or sys.__stderr__).returncode
