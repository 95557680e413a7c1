"""`strata-build simulate`, on kernels from Triton and from nvcc."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.projects import strata_build

BUGGY = Path(__file__).parents[1] / "support/buggy"
START = """
import buggy_kernels, strata_kernels, torch
def kernel(name): return strata_kernels.load("buggy").kernel(name)
x = torch.arange(64.0, device="cuda")
cells = torch.zeros(2, dtype=torch.int32, device="cuda")
"""
SOUND = """
buggy_kernels.fill[(1,)](out := torch.zeros(99, device="cuda"), 99, 0)
kernel("reverse")[(1,)](x, WAITS=1)
kernel("count")[(3,)](cells, INSIDE=1)
assert out.unique().tolist() == [7]
assert x.tolist() == list(range(64))[::-1]
assert cells.tolist() == [0, 192]
"""
ENDLESS = """
@triton.jit
def churn(out, steps):
    value = tl.arange(0, 128)
    for _ in range(steps):
        value = value * value + 1
    tl.store(out + tl.arange(0, 128), value)
"""
CHURN = "import kernels, torch; out = torch.zeros(128, dtype=torch.int32, device='cuda')\n"


@pytest.fixture(scope="module")
def copy_of_buggy(tmp_path_factory):
    return shutil.copytree(BUGGY, tmp_path_factory.mktemp("simulate") / "buggy")


@pytest.fixture
def buggy(copy_of_buggy, monkeypatch):
    monkeypatch.chdir(copy_of_buggy)
    return copy_of_buggy


def simulate(*options, program):
    return strata_build("simulate", *options, "--", sys.executable, "-c", program)


def fault_of(buggy, arch, launch):
    result = simulate("--project", buggy, "--arch", arch, program=START + launch)
    assert result.status == 1, result.err
    assert result.err.count("fault: ") == 1, result.err
    return result.err.partition("fault: ")[2].replace(f"{buggy}/", "")


def test_sound_kernels_give_real_results_on_each_arch(buggy):
    result = simulate("--project", buggy, "--arch", "all", "--json", program=START + SOUND)
    runs = json.loads(result.out)["runs"]
    assert result.status == 0, result.err
    assert [run["arch"] for run in runs] == ["sm60", "sm75"]
    assert [sum(run["launches"].values()) for run in runs] == [3, 3]
    assert [run["misses"] for run in runs] == [[], []]


def test_an_off_by_one_store_names_the_thread_and_the_line(buggy):
    report = fault_of(buggy, "sm75", "buggy_kernels.fill[(1,)](torch.zeros(99, device='cuda'), 99, 1)")
    assert report.startswith("fill: thread 99 of block (0, 0, 0) writes 4 bytes outside every tensor's storage")
    assert "at offset 396 of the 396 bytes that parameter 0 points into" in report
    assert "buggy_kernels.py:8: tl.store(out + at, 7.0, at < n + BEYOND)" in report


def test_a_dropped_barrier_names_the_thread_and_the_line(buggy):
    report = fault_of(buggy, "sm75", "kernel('reverse')[(1,)](x, WAITS=0)")
    assert "thread 0 of block (0, 0, 0) reads 4 bytes of shared memory at offset 252, which was never written" in report
    assert "buggy.cu:6: x[threadIdx.x] = tile[63 - threadIdx.x];" in report


def test_a_lock_hangs_on_pascal_alone(buggy):
    launch = "kernel('count')[(3,)](cells, INSIDE=0); assert cells.tolist() == [0, 192]"
    assert simulate("--project", buggy, "--arch", "sm75", program=START + launch).status == 0
    report = fault_of(buggy, "sm60", launch)
    assert "can hang on Pascal, where a warp's threads move together" in report
    assert "buggy.cu:22: while (atomicCAS(cells, 0, 1) != 0) {}" in report


def test_a_fault_that_the_workload_catches_still_fails(buggy):
    launch = "import contextlib\nwith contextlib.suppress(Exception): kernel('reverse')[(1,)](x, WAITS=0)"
    assert "never written" in fault_of(buggy, "sm75", launch)


def test_with_no_project_kernels_are_compiled_live(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(BUGGY / "buggy_kernels.py", tmp_path)
    launch = "import buggy_kernels, torch; buggy_kernels.fill[(1,)](torch.zeros(99, device='cuda'), 99, {})".format
    assert simulate("--arch", "sm61", program=launch(0)).status == 0
    result = simulate("--arch", "sm61", program=launch(1))
    assert result.status == 1
    assert "buggy_kernels.py:8: tl.store" in result.err


def test_a_long_launch_is_skipped_named_and_not_passed(project, monkeypatch):
    monkeypatch.chdir(project.write(kernels_py=ENDLESS).folder)
    result = simulate("--launch-limit", 1, program=CHURN + "for n in (3, 2**31 - 1): kernels.churn[(999,)](out, n)")
    assert result.status == 1
    assert "FAILED. 1 launch of 1 kernel ran to the end." in result.err
    assert re.search(r"skipped: churn with the grid \(999, 1, 1\) would take \d+ s or more", result.err)


def test_a_long_launch_shows_progress_and_can_be_interrupted(project):
    program = CHURN + "kernels.churn[(1,)](out, 2**31 - 1)"
    command = [sys.executable, "-m", "strata_build", "simulate", "--", sys.executable, "-c", program]
    folder = project.write(kernels_py=ENDLESS).folder
    with subprocess.Popen(
        command,
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    ) as process:
        progress = next(line for line in process.stderr if line.startswith("Simulating"))
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) != 0
    assert progress.endswith("churn is 0% done\n")


def test_printing_and_assertions(project, monkeypatch, capfd):
    source = """
    @triton.jit(debug=True)
    def tell(x):
        value = tl.load(x)
        tl.device_print("seen", value)
        tl.device_assert(value < 3, "too large")
    """
    monkeypatch.chdir(project.write(kernels_py=source).folder)
    launch = "import kernels, torch; kernels.tell[(1,)](torch.full((1,), 3.25, device='cuda'), num_warps=1)"
    result = simulate(program=launch)
    assert "seen: 3.250000" in capfd.readouterr().out
    assert "fails the assertion" in result.err
    assert "too large" in result.err


def test_an_unknown_instruction_is_refused_by_name(project, monkeypatch):
    source = """
    @triton.jit
    def signal(x):
        tl.store(x, tl.inline_asm_elementwise("pmevent 1; mov.b32 $0, 1;", "=r", [], tl.int32, False, 1))
    """
    monkeypatch.chdir(project.write(kernels_py=source).folder)
    result = simulate(program="import kernels, torch; kernels.signal[(1,)](torch.zeros(1, device='cuda'))")
    assert result.status == 1
    assert "refused: The simulator cannot run signal: it has the instruction pmevent." in result.err


def test_what_cannot_be_simulated_or_launches_nothing_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = simulate("--arch", "sm90", program="pass")
    assert refused.status == 2
    assert "sm90 cannot be simulated: its matrix products use wgmma" in refused.err
    idle = simulate(program="pass")
    assert idle.status == 1
    assert "No kernel was launched" in idle.err
