"""Serving engines that run nvcc themselves: recorded and built with no GPU, and served with no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from strata_build.toolchains import cuda_toolchain
from strata_build.workloads.jit_caches import empty_jit_caches
from strata_kernels.audit.inspection import find_problems
from support.projects import Project, strata_build

EXAMPLES = Path(__file__).parents[2] / "examples"
# With no GPU, each library is loaded, and its functions are not called.
SERVING = """
import runpy, sys, strata_kernels, torch, tvm_ffi
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.extensions.stand_ins import StandInModule
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
card = Device.typical(arch_for(90))
fake_cuda(torch, card)
answer_as(card)
strata_kernels.activate(sys.argv[1], "error")
load = tvm_ffi.load_module
tvm_ffi.load_module = lambda path: print("loaded", load(path).kind) or StandInModule("loaded")
runpy.run_path("program.py")["run"]()
"""


@pytest.mark.parametrize("engine", ["flashinfer", "sglang"])
def test_the_committed_recording_is_what_the_engine_compiles(engine, monkeypatch):
    monkeypatch.chdir(EXAMPLES / engine)
    result = strata_build("record", "--no-gpu", "--arch", "all", "--check")
    assert result.status == 0, result.err


@pytest.mark.parametrize(("engine", "libraries"), [("flashinfer", 1), ("sglang", 2)])
def test_the_engines_own_jit_gets_its_libraries(engine, libraries, tmp_path):
    project = Project(shutil.copytree(EXAMPLES / engine, tmp_path / engine))
    manifest = project.built("sm90", cuda=13)
    (tmp_path / "ninja").symlink_to(Path(sys.executable).with_name("ninja"))
    env = {"PATH": str(tmp_path), "CUDA_HOME": os.devnull, **empty_jit_caches(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join([str(project.site), *sys.path])
    env["LD_LIBRARY_PATH"] = str(cuda_toolchain(manifest.cell).target_folder() / "lib")
    command = [sys.executable, "-c", SERVING, manifest.project]
    result = subprocess.run(command, cwd=project.folder, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("loaded library") == libraries


def test_deepgemm_is_built_from_its_recording(tmp_path):
    """It asks the driver from C++, so only a Hopper can record or serve it."""
    manifest = Project(shutil.copytree(EXAMPLES / "deepgemm", tmp_path / "deepgemm")).built("sm90", cuda=13)
    assert find_problems(manifest.folder) == []
    assert sorted(row.tensor_cores for row in manifest.libraries()) == [False, True, True]
