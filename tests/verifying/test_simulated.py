"""`verify` with no GPU, on a simulated T4."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support.projects import Project, strata_build
from support.tampering import in_ptx, tampered

CHECKED = Path(__file__).parents[1] / "support/checked"
SHIFT = """
import checked_kernels, torch
x, out = torch.zeros(2, 128, device="cuda")
checked_kernels.shift[(1,)]((x, out), 96, BLOCK=128)
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    project = Project(shutil.copytree(CHECKED, tmp_path_factory.mktemp("verify") / "checked"))
    assert project.record("--arch", "sm75", run=["checked_workload.py"]).status == 0
    project.built("sm75", cuda=13)
    return project


@pytest.fixture
def wheel(checked, monkeypatch):
    monkeypatch.chdir(checked.folder)
    return next(checked.dist.glob("checked_sm75_*"))


def verify(wheel, *options, run):
    return strata_build("verify", "--simulate", "--wheel", wheel, *options, "--", sys.executable, *run)


def evidence(folder):
    (cell,) = json.loads(strata_build("report", folder, "--json").out)["cells"]
    return {kernel["name"].rpartition(":")[2]: kernel["evidence"] for kernel in cell["kernels"]}


def test_a_right_wheel_passes_and_earns_its_level(wheel):
    result = verify(wheel, run=["checked_workload.py", "--check"])
    assert result.status == 0, result.out + result.err
    assert "checked_kernels:shift: 3 identical" in result.out
    levels = evidence(wheel.parent)
    assert levels.pop("through_a_table") == "inspected"
    assert set(levels.values()) == {"simulated"}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0f3FC00000", "0f3FC01000", "At [0], the wheel wrote 1.50048828125 and plain Triton 1.5."),
        ("ret;", "trap;", "thread 0 of block (0, 0, 0) runs a trap"),
    ],
)
def test_a_wrong_wheel_fails_and_the_report_shows_it(wheel, tmp_path, old, new, words):
    result = verify(tampered(wheel, tmp_path, in_ptx("shift", old, new)), run=["-c", SHIFT])
    assert result.status == 1
    assert words in result.out
    assert evidence(tmp_path)["shift"] == "failed"


def test_a_launch_that_is_too_long_is_named_and_earns_nothing(wheel, tmp_path):
    copy = Path(shutil.copy(wheel, tmp_path))
    result = verify(copy, "--launch-limit", 0.1, run=["-c", SHIFT.replace("[(1,)]", "[(2**30,)]")])
    assert result.status == 1
    assert "shift with the grid (1073741824, 1, 1) would take" in result.out
    assert "No launch was compared" in result.out
    assert evidence(tmp_path)["shift"] == "inspected"
