"""No launch that was made is lost, and none is left out of a wheel in silence."""

import os
import signal
import subprocess
import sys

import pytest

import strata_kernels
from support.projects import strata_build
from support.sources import COPY, COPY_TOML

LAUNCH = """
import types, kernels
tensor = types.SimpleNamespace(dtype="float16", data_ptr=lambda: 64)
kernels.copy[(1,)](tensor, tensor, 1, 16)
"""
THEN_WAIT = LAUNCH + "print('launched', flush=True); input()"


@pytest.fixture
def copying(project):
    return project.write('launches = ["launches.jsonl"]', kernels_py=COPY)


def start_recording(project, arch):
    """Returns once the workload has launched. It ends when it is sent a line."""
    command = ["-m", "strata_build", "record", "--no-gpu", "--arch", arch, "--out", "launches.jsonl", "--"]
    process = subprocess.Popen(
        [sys.executable, *command, sys.executable, "-c", THEN_WAIT],
        cwd=project.folder,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    assert b"launched\n" in process.stderr
    return process


def test_ctrl_c_keeps_what_was_launched(copying):
    process = start_recording(copying, "sm75")
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert [row["function"] for row in copying.rows()] == ["kernels:copy"]


def test_two_recorders_may_write_one_file(copying):
    processes = [start_recording(copying, arch) for arch in ("sm75", "sm80")]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [process.wait() for process in processes] == [0, 0]
    assert [row["archs"] for row in copying.rows()] == [["sm75", "sm80"]]


def test_a_symlinks_target_is_written(copying, tmp_path):
    (link := copying.folder / "launches.jsonl").symlink_to(tmp_path / "kept.jsonl")
    assert copying.record("--arch", "sm75", run=["-c", LAUNCH]).status == 0
    assert (link.is_symlink(), "kernels:copy" in (tmp_path / "kept.jsonl").read_text()) == (True, True)


def test_misses_cannot_be_recorded_into_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(strata_kernels.StrataError, match="there is no such folder"):
        strata_kernels.activate("demo", record_misses=tmp_path / "absent/misses.jsonl")


def test_init_record_and_wheel_ship_an_installed_packages_kernels(project, tmp_path, monkeypatch):
    type(project)(tmp_path / "installed").write(kernels_py=COPY)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path / "installed"), *sys.path]))
    monkeypatch.syspath_prepend(tmp_path / "installed")
    assert strata_build("init", project.folder, "--arch", "sm75").status == 0
    project.built("sm75")
    assert "launches.jsonl is empty, so only declared kernels are built" in project.warnings
    assert project.record("--arch", "sm75", run=["-c", LAUNCH]).status == 0
    assert project.built("sm75").variants("kernels:copy")


def test_a_recording_that_nothing_builds_is_pointed_out(project):
    project.write(COPY_TOML, kernels_py=COPY)
    advice = 'does not list it. Add "launches.jsonl" to cache.launches.'
    assert advice in project.record("--arch", "sm75", run=["-c", LAUNCH]).err
    project.built("sm75")
    assert advice in project.warnings
