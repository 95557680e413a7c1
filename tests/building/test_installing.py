"""The runtime's wheel, as pip and uv install it."""

import io
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from strata_build.compilers.tools import local_tools
from strata_build.project import read_project
from strata_build.wheels.caches import top_wheel
from support.projects import START_AS_PYTHON_3_18, strata_build, unpack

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
    assert (
        'strata-kernels install "strata-kernels[build]"'
        in python("-m", "strata_build", "wheel", "--arch", "sm75").stderr
    )


@pytest.mark.parametrize("project", ["", "sample"])
def test_a_python_that_ignores_pth_lines_still_activates_and_otherwise_imports_nothing(python, project):
    program = START_AS_PYTHON_3_18 + "print([name for name in sys.modules if name.startswith('strata_')])"
    site = python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))").stdout.strip()
    done = python("-S", "-c", program, site, STRATA_KERNELS_ACTIVATE=project)
    assert ("strata_kernels.activation.start_up" in done.stdout) if project else done.stdout == "[]\n", done.stderr


def test_a_python_that_ignores_pth_lines_still_finds_a_declared_extension(project):
    project.write('[extension.ops]\nsources = ["ops.cpp"]', ops_cpp="")
    with local_tools() as tools:
        read = read_project(project.folder)
        wheel = top_wheel(read, [(read.cells[0], read.platforms[0])], tools)
    site = unpack([io.BytesIO(wheel.data)], project.folder / "site")
    program = START_AS_PYTHON_3_18 + "import importlib.util as u; print(*map(bool, map(u.find_spec, ['ops', 'other'])))"
    assert subprocess.check_output([sys.executable, "-S", "-c", program, site], text=True) == "True False\n"


def test_a_variable_activates_a_program_that_one_cannot_edit(python):
    borrow = f"import sys; sys.path += {sys.path!r}; import triton; "
    program = borrow + "print(triton.JITFunction.run.__module__)"
    assert python("-c", program).stdout.strip() == "triton.runtime.jit"
    assert (
        python("-c", program, STRATA_KERNELS_ACTIVATE="sample").stdout.strip()
        == "strata_kernels.interop.triton.launches"
    )
    wrong = python("-c", program, STRATA_KERNELS_ACTIVATE="absent", STRATA_KERNELS_ON_MISS="error")
    assert wrong.returncode == 1
    assert "No wheel of absent" in wrong.stderr
