"""A program written against a release keeps working: its imports resolve, and its calls still bind."""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata_build.store.own_code import PACKAGES
from strata_kernels._moved import MOVED
from support.standin import Tensor

LINES = [line for file in Path(__file__).parent.glob("names-*.txt") for line in file.read_text().splitlines()]
MODULES = [line for line in LINES if line[0] != "#" and ":" not in line]
NAMES = [line.split() for line in LINES if line[0] != "#" and ":" in line]


def test_every_module_imports_under_its_old_name():
    """In a new process, as a user's program would."""
    program = "import importlib, sys\nfor name in sys.argv[1:]: importlib.import_module(name)"
    subprocess.run(
        [sys.executable, "-c", program, *MODULES], env=os.environ | {"STRATA_KERNELS_ACTIVATE": ""}, check=True
    )


@pytest.mark.parametrize(
    ("reference", "parameters"), [(row[0], row[1:]) for row in NAMES], ids=[row[0] for row in NAMES]
)
def test_every_name_imports_and_takes_the_same_arguments(reference, parameters):
    module, name = reference.split(":")
    value = getattr(__import__(module, fromlist=[name]), name)
    if not parameters:
        return
    signature = inspect.signature(value)
    positional = [each.strip("=") for each in parameters if each[0] != "*"]
    assert list(signature.bind_partial(*positional).arguments) == positional
    for given in (parameters, [each for each in parameters if each[-1] != "="]):
        signature.bind(**{each.strip("*="): None for each in given})


def test_an_old_name_is_the_same_module_and_not_a_copy():
    assert importlib.import_module("strata_kernels.driver") is importlib.import_module(MOVED["strata_kernels.driver"])
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("strata_kernels.never_existed")


@pytest.mark.isolated
def test_a_program_in_the_old_words_builds_loads_and_launches(install_sample, machine, tmp_path):
    from strata_build.cli import main
    from strata_build.files import write_atomically
    from strata_build.lending import PACKAGES as lent
    from strata_build.limits import machine_capacity
    from strata_kernels.audit.wheels import read_wheel
    from strata_kernels.loading import load_function
    from strata_kernels.manifest import FILE_NAME, Manifest, write_manifest

    import strata_kernels
    from strata_build.compiling.tools import local_tools
    from strata_build.wheels.runtime import runtime_wheel
    from strata_matrix import CELLS

    assert (main(["matrix"]), machine_capacity().jobs > 0, lent) == (0, True, PACKAGES)
    with local_tools() as tools:
        wheel = runtime_wheel(CELLS[0].platform, tools)
    write_atomically({tmp_path / wheel.name: wheel.data, tmp_path / FILE_NAME: write_manifest("a", "1", CELLS[0], {})})
    assert (read_wheel(str(tmp_path / wheel.name)).version, Manifest(tmp_path).cell) == (
        strata_kernels.__version__,
        CELLS[0],
    )
    install_sample("sm75-cu12")
    machine.start(75)
    cache = strata_kernels.load("sample")
    load_function(cache.selection(), cache.kernel("scale").select(Tensor(), Tensor(), 1.0, 16, NEGATE=False))
    cache.kernel("scale")[(1,)](Tensor(), Tensor(), 1.0, 16, NEGATE=False)
    assert [call.call for call in machine.calls()][-2:] == ["load", "launch"]
