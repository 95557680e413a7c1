import importlib
import os
import shutil
import sys
from pathlib import Path

import pytest

import strata_kernels
from support.projects import LIVE


@pytest.fixture
def folder(tmp_path):
    """A copy of the kernels' module, which a test may edit."""
    return Path(shutil.copytree(LIVE, tmp_path / "program", ignore=shutil.ignore_patterns("__pycache__")))


@pytest.fixture
def start(folder, machine, tmp_path):
    """In an isolated test: activates with no compiler on the PATH, and gives the kernels' module."""

    def start(*gpus, activate=True, **env):
        os.environ.update(env, PATH="", CC="none", TRITON_CACHE_DIR=str(tmp_path / "triton"))
        sys.path.insert(0, str(folder))
        sys.dont_write_bytecode = True
        machine.start(*gpus)
        if activate:
            strata_kernels.activate()
        return importlib.import_module("live_kernels")

    return start


@pytest.fixture
def compiles(caplog):
    """The kernels that this process has compiled so far."""
    caplog.set_level("DEBUG", "strata_kernels.live.compiling")
    return lambda: [each.args[0] for each in caplog.records if each.name == "strata_kernels.live.compiling"]
