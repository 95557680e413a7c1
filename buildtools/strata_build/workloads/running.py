"""Runs a user's command so that every Python process in it starts by importing one of our modules."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from strata_build.errors import InputError
from strata_build.execution.lending import lend_packages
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


def check_command(command: Sequence[str]) -> None:
    if not command:
        raise InputError("No workload given. End the command with one, such as: -- python workload.py")
    if not shutil.which(command[0]):
        hint = f"Write: -- python {command[0]}" if command[0].endswith(".py") else "Check its name and PATH."
        raise InputError(f"{command[0]} is not a program that can be run. {hint}")


def run_workload(
    command: Sequence[str], work: Path, hook: str, arguments: Arguments, env: Mapping[str, str] = {}
) -> int:
    """Each process calls `install(**arguments)` of the module `hook`. The workload's output goes to our stderr."""
    lent = lend_packages(work)
    (lent / "sitecustomize.py").write_text(_SITE, encoding="utf-8")
    (lent / "hook.json").write_text(json.dumps([hook, arguments]), encoding="utf-8")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_ON or not name.startswith("STRATA_KERNELS_")
    }
    path = os.pathsep.join(filter(None, [str(lent), os.environ.get("PYTHONPATH")]))
    return subprocess.run(command, env={**inherited, **env, "PYTHONPATH": path}, stdout=sys.__stderr__).returncode
