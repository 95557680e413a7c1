"""The runtime's wheel, as pip and uv install it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.projects import strata_build

CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    return Path(strata_build("runtime", "--out", tmp_path_factory.mktemp("runtime")).out.strip())


@pytest.fixture(scope="module")
def python(runtime, sample_wheel, tmp_path_factory):
    """An environment with the runtime, one cell, and none of the build's dependencies."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder)
    install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--no-deps", "--python", folder / "bin/python"]
    subprocess.run([*install, runtime, sample_wheel("sm75-cu12")], check=True)
    return lambda *arguments, **env: subprocess.run(
        [folder / "bin/python", *arguments], env=CLEAN | env, cwd=folder, capture_output=True, text=True
    )


def test_both_kinds_of_wheel_are_manylinux_2_28(runtime, sample_wheel, tmp_path):
    assert runtime.name.endswith("-cp311-abi3-manylinux_2_28_x86_64.whl")
    for wheel in (runtime, sample_wheel("sm75-cu12")):
        audit = "from auditwheel.main import main; raise SystemExit(main())"
        options = ["repair", "--plat", "manylinux_2_28_x86_64", "--exclude", "libcudart.so.*", "-w", tmp_path, wheel]
        path = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}"}
        result = subprocess.run(
            [sys.executable, "-c", audit, *options], env=CLEAN | path, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        assert "Grafting" not in result.stderr


def test_the_runtime_needs_nothing_of_the_build(python):
    program = "import strata_kernels as s, sys; print(s.load('sample').installed.manifests[0].cell, *sys.modules)"
    cell, *modules = python("-c", program).stdout.split()
    assert cell == "sm75-cu12"
    assert not {"strata_build", "ctypes", "dataclasses", "strata_kernels.binary"} & set(modules)
    assert 'pip install "strata-kernels[build]"' in python("-m", "strata_build", "wheel", "--arch", "sm75").stderr


def test_a_variable_activates_a_program_that_one_cannot_edit(python):
    borrow = f"import sys; sys.path += {sys.path!r}; import triton; "
    program = borrow + "print(triton.JITFunction.run.__module__)"
    assert python("-c", program).stdout.strip() == "triton.runtime.jit"
    assert python("-c", program, STRATA_KERNELS_ACTIVATE="sample").stdout.strip() == "strata_kernels.interop.launches"
    wrong = python("-c", program, STRATA_KERNELS_ACTIVATE="absent", STRATA_KERNELS_ON_MISS="error")
    assert (wrong.returncode, "No wheel of absent" in wrong.stderr) == (1, True)
