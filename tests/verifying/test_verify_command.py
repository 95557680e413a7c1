"""What `verify` does before and after the comparing, which tests/gpu covers. The GPU is the stand-in driver's."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

from support.projects import strata_build
from support.sources import COPY, COPY_TOML

pytestmark = pytest.mark.isolated
# A workload that reports as the verifier inside it would.
REPORTING = """
import strata_kernels, sys
from strata_build.workloads.verifying.findings import RunFinding
strata_kernels.load("demo").observer.note(RunFinding(sys.argv[1], "target differs", "copy", "copy[BLOCK=64]", "sm75"))
"""
LAUNCHING = """
import contextlib, kernels, strata_kernels, sys
from support.standin import Machine, Tensor
Machine(sys.argv[1], "driver.log").start(75)
strata_kernels.activate("demo", on_miss="error")
for block in (64, 128, 32):
    with contextlib.suppress(strata_kernels.MissError):
        kernels.copy[(1,)](Tensor("float16"), Tensor("float16"), 5, BLOCK=block)
"""


def verify(project, *options, workload=(REPORTING, "identical")):
    source = () if "--wheel" in options else ("--project", project.folder)
    return strata_build("verify", *source, *options, "--", sys.executable, "-c", *workload)


def levels(project):
    cells = json.loads(strata_build("report", project.dist, "--json").out)["cells"]
    return {cell["cell"]: cell["kernels"][0]["evidence"] for cell in cells}


@pytest.fixture
def copying(project):
    return project.write('archs = "sm61 sm75 sm90"\ncuda = 12\n' + COPY_TOML, kernels_py=COPY)


def test_it_needs_a_workload():
    assert "No workload given" in strata_build("verify").err


def test_what_this_gpu_cannot_run_is_refused(copying, machine):
    copying.built("sm90")
    top, hopper = sorted(copying.dist.glob("*.whl"))
    machine.start(86)
    for options, message in [
        ((), "no cell is for GPU 0"),
        (("--arch", "sm75,sm90"), "sm90-cu12 cannot be verified on GPU 0"),
        (("--arch", "sm80"), "it leaves sm80 out"),
        (("--wheel", hopper), "sm_90a serves sm90 alone"),
        (("--wheel", hopper, "--arch", "sm75"), "is for sm90 alone"),
        (("--wheel", top), "is not a cell's wheel"),
        (("--wheel", "absent.whl"), "does not exist"),
    ]:
        result = verify(copying, *options)
        assert result.status == 2, result.err
        assert message in result.err, result.err


def test_the_wheels_in_dist_get_their_levels_and_no_pass_hides_a_failure(copying, machine):
    copying.built("sm75")
    (wheel,) = copying.dist.glob("*sm75*")
    built = wheel.stat().st_mtime_ns
    machine.start(75)
    result = verify(copying, "--arch", "all")
    assert result.status == 0, result.err
    assert "sm90-cu12 cannot be verified" in result.err
    assert "plain Triton cannot compile it for sm61, so the reference is its code for sm75" in result.out
    assert wheel.stat().st_mtime_ns == built
    assert levels(copying) == {"sm61-cu12": "replayed", "sm75-cu12": "native"}

    result = verify(copying, workload=(REPORTING, "differs"))
    assert result.status == 1
    assert result.out.splitlines()[-1] == "  differs: copy[BLOCK=64]: target differs"
    assert verify(copying).status == 0
    assert levels(copying) == {"sm61-cu12": "replayed", "sm75-cu12": "failed"}

    copying.edit("kernels.py", "at < n), at < n", "at < n) + 1, at < n")
    copying.built("sm75")
    assert verify(copying).status == 0
    assert levels(copying)["sm75-cu12"] == "native"
    assert len(list(copying.dist.glob("evidence/*sm75*"))) == 1


def test_comparing_nothing_or_a_failed_workload_is_a_failure(copying, machine):
    machine.start(75)
    for workload, message in [
        (("pass",), "No launch was compared"),
        ((REPORTING, "skipped"), "No launch was compared"),
        ((REPORTING + "sys.exit(3)", "identical"), "The workload ended with status 3"),
    ]:
        result = verify(copying, workload=workload)
        assert result.status == 1, result.out
        assert message in result.out, result.out


def test_launches_that_were_not_compared_are_counted(copying, machine):
    machine.start(75)
    program = (
        REPORTING + 'for _ in range(3): strata_kernels.load("demo").observer.note(RunFinding("skipped", "why", "copy"))'
    )
    result = verify(copying, workload=(program, "identical"))
    assert "passed. Launches compared: 1. Not compared: 3." in result.out
    assert "copy: 1 identical, and 3 not compared" in result.out
    with pytest.raises(SystemExit):
        verify(copying, "--budget", "nan")


def test_a_damaged_wheel_fails_before_the_workload_runs(copying, machine, tmp_path):
    copying.built("sm75")
    (wheel,) = copying.dist.glob("*sm75*")
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(tmp_path / wheel.name, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name) + (b"\0" if name.endswith(".cubin") else b""))
    wheel.write_bytes(wheel.read_bytes()[:500])
    machine.start(75)
    for damaged, message in [(tmp_path / wheel.name, "does not match its hash"), (wheel, "is damaged")]:
        result = verify(copying, "--wheel", damaged, "--json")
        (finding,) = json.loads(result.out)["cells"][0]["findings"]
        assert result.status == 1
        assert message in finding["detail"]


def test_a_miss_is_told_from_a_variant_that_was_left_out(copying, machine, monkeypatch):
    copying.edit(
        "strata.toml", "[64] }", '[64, 128] }\nunsupported = [{ when = { BLOCK = 128 }, reason = "too wide" }]'
    )
    monkeypatch.chdir(copying.folder)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    machine.start(75)
    result = verify(copying, "--json", workload=(LAUNCHING, machine.library))
    findings = json.loads(result.out)["cells"][0]["findings"]
    assert [finding["result"] for finding in findings] == ["skipped", "left out", "missed", "failed"], findings
    assert "only the memory of torch tensors" in findings[0]["detail"]
    assert Path("driver.log").read_text().count('"launch"') == 1
