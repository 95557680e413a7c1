"""Whole programs with no recording: `run`, the notebook, torch.compile, and `record` on an old card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import strata_kernels
from strata_build.project.recordings import read_recording
from strata_build.workloads import recorder
from strata_kernels.cli import main
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
from support.notebook import OLD_CARD, run_notebook
from support.standin import Tensor

ROOT = Path(__file__).parents[2]


@pytest.fixture
def with_torch(start, tmp_path):
    def with_torch(gpu, **env):
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork
        start(gpu, activate=False, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "inductor"), **env)
        card = Device.typical(arch_for(gpu))
        fake_cuda(torch, card)
        answer_as(card)  # in place of a torch that sees the card

    return with_torch


@pytest.mark.isolated
@pytest.mark.parametrize(("gpu", "has_tensor_cores"), [(75, True), (60, False)])
def test_the_notebook(with_torch, machine, gpu, has_tensor_cores):
    """The stand-in computes and times nothing. tests/gpu checks the notebook's numbers."""
    with_torch(gpu, STRATA_KERNELS_TUNE="0")
    output = run_notebook(OLD_CARD)
    assert f"compiles its kernels for sm{gpu}" in output
    assert f"tensor cores: {has_tensor_cores}" in output
    assert [launch.name for launch in machine.calls("launch")] == ["matmul", "histogram"]
    assert output.count("1 image") == 2


@pytest.mark.isolated
def test_torch_compile_on_pascal(with_torch, machine, monkeypatch, tmp_path):
    with_torch(61)
    monkeypatch.setattr("torch._inductor.runtime.triton_heuristics.CachingAutotuner.bench", lambda *_, **__: 1.0)
    strata_kernels.activate()
    summed = torch.compile(lambda total, rows, x: total.index_add(0, rows, x.softmax(-1)).bfloat16())
    summed(torch.zeros(8, 64).cuda(), torch.zeros(32).long().cuda(), torch.ones(32, 64).cuda())
    names = {launch.name for launch in machine.calls("launch")}
    assert [name for name in names if "index_add" in name]
    assert {load.target for load in machine.calls("load")} == {61}
    assert not list(tmp_path.rglob("*.cubin"))
    assert main(["cache", "export", str(tmp_path / "out")]) == 0
    exported = read_recording([tmp_path / "out/launches.jsonl"]).launches
    assert {launch.function.partition(":")[2] for launch in exported} == names


@pytest.mark.isolated
def test_record_on_a_real_pascal_card_gets_past_an_atomic(start, machine, tmp_path):
    kernels = start(60, activate=False)
    recorder.install(str(tmp_path), list(Device.typical(arch_for(60))), on_gpu=True)
    kernels.count[(1,)](Tensor("int32"), Tensor("int32"), 32)
    assert machine.last.name == "count"
    (launch,) = read_recording([tmp_path / recorder.LAUNCHES]).launches
    assert launch.function == "live_kernels:count"


@pytest.fixture
def python(tmp_path):
    """An environment that has this checkout, with the start-up hook that its wheel installs."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "strata_kernels.pth").write_bytes((ROOT / "strata_kernels.pth").read_bytes())
    return tmp_path / "env/bin/python"


def run(*arguments, folder=""):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    command = [sys.executable, "-m", "strata_kernels.cli", "run", *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def test_run_activates_an_unchanged_program_and_gives_its_status(python, machine, folder):
    program = f"""
import sys
from support.standin import Machine, Tensor
Machine({str(machine.library)!r}, {str(machine.log)!r}).start(86)
from live_kernels import count
print(".target sm_60" in count[(1,)](Tensor("int32"), Tensor("int32"), 32).asm["ptx"], sys.argv[1:])
sys.exit(7)
"""
    result = run("--as", "6.0", "--", python, "-c", program, "install", "--", "--as", folder=folder)
    assert result.stdout == "True ['install', '--', '--as']\n", result.stderr
    assert result.returncode == 7


def test_run_refuses_what_it_could_not_activate(python):
    next(python.parents[1].rglob("strata_kernels.pth")).unlink()
    assert "does not have strata-kernels installed" in run("--", python, "-c", "print('ran')").stderr
    assert "Write: -- python train.py" in run("--", "train.py").stderr
    assert "nothing to run" in run().stderr
    assert "Name one" in run("--as", "Pascal", "--", python).stderr
