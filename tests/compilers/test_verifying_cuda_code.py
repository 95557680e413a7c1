"""`verify` beside the machine's own compiles. The results come from host code, so no GPU is needed."""

import sys

import pytest
import torch

from strata_build.project import read_project
from strata_build.workloads.running import Workload
from strata_build.workloads.verifying.cuda_code.judging import judge
from strata_build.workloads.verifying.running import Setting, verify
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for

TURING = Setting(arch_for(75), Device.typical(arch_for(75)), 60, 0)
CALLING = """
import sys, strata_kernels, torch
from support.standin import Machine
Machine(sys.argv[1], "driver.log").start(75)
print(torch.tensor(strata_kernels.load("demo").library("sums").answer()))
"""


@pytest.fixture
def with_compilers(own_toolkit, monkeypatch):
    for name, value in (own_toolkit | {"AS_TENSOR": "1"}).items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
def test_a_programs_runs_of_nvcc_gain_evidence(built, with_compilers):
    verdict = verify(Workload([sys.executable, "jit.py", "library,at_once"], built.folder), built.manifest, TURING)
    assert verdict.ok, verdict.findings
    assert list(verdict.levels.values()) == ["native"] * 4
    assert len(verdict.not_compared) == 2


@pytest.mark.slow
def test_a_library_that_its_sources_no_longer_give_differs(project, with_compilers, standin_library, monkeypatch):
    project.write('[cuda.sums]\nsources = ["sums.cu"]', sums_cu='extern "C" int answer() { return STRATA_ARCH; }')
    manifest = project.built("sm75")
    project.edit("sums.cu", "STRATA_ARCH", "STRATA_ARCH + 1")
    workload = Workload([sys.executable, "-c", CALLING, str(standin_library)], project.folder, sys.path)
    verdict = verify(workload, manifest, TURING, read_project(project.folder))
    assert verdict.levels == {"sums": "failed"}
    assert "the wheel wrote 750 and this machine's own compile 751" in verdict.findings[0].detail


def test_a_workload_is_not_run_for_libraries_whose_sources_are_not_given(project, with_compilers):
    project.write('[cuda.sums]\nsources = ["sums.cu"]', sums_cu='extern "C" int answer() { return 1; }')
    workload = Workload([sys.executable, "-c", "open('ran', 'w')"], project.folder)
    verdict = verify(workload, project.built("sm75"), TURING)
    assert (verdict.findings[0].result, verdict.findings[0].detail) == ("skipped", "sums: the sources need --project")
    assert not (project.folder / "ran").exists()


def test_with_no_compiler_nothing_gains_evidence(built, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_HOME", "/nowhere")
    verdict = verify(Workload([sys.executable, "jit.py", "library"], built.folder), built.manifest, TURING)
    assert not verdict.ok
    assert "no nvcc" in verdict.findings[0].detail


VALUES = torch.linspace(1, 2, 64).half().float()


@pytest.mark.parametrize(
    ("ours", "second", "result"),
    [
        (VALUES, VALUES, "identical"),
        (VALUES + 2**-10, VALUES, "close"),
        (VALUES + 2**-6, VALUES, "differs"),
        (VALUES + 2**-6, VALUES + 2**-7, "close"),
        (VALUES.where(VALUES < 2, torch.nan), VALUES, "differs"),
        (VALUES[1:], VALUES, "differs"),
        (VALUES, -VALUES, "skipped"),
        (VALUES, None, "skipped"),
    ],
)
def test_a_result_may_move_by_a_step_and_by_its_own_spread(ours, second, result):
    assert judge("result 1", ours, VALUES, second).result == result
