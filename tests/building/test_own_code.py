"""A stored result is not reused once our code that made it has changed."""

import os
import shutil
import subprocess
import sys

import pytest

from strata_build.store.own_code import PACKAGES
from support.sources import COPY, COPY_TOML


@pytest.mark.parametrize(
    ("file", "compiled"),
    [
        ("strata_build/compiling/triton/worker.py", 1),
        ("strata_build/compiling/cuda/objects.py", 1),
        ("strata_build/compiling/ptxas.py", 2),  # it reads the figures of both
        ("strata_build/report/page.py", 0),
    ],
)
def test_an_edit_to_our_code_redoes_what_that_code_made(project, tmp_path, file, compiled):
    project.write(COPY_TOML + '[cuda.lib]\nsources = ["lib.c"]', kernels_py=COPY, lib_c="int one;").built("sm80")
    for name, folder in PACKAGES.items():
        shutil.copytree(folder, tmp_path / "ours" / name)
    with open(tmp_path / "ours" / file, "a") as source:
        source.write(f"# {os.urandom(8).hex()}\n")  # the store outlives the test
    command = [sys.executable, "-m", "strata_build", "wheel", project.folder, "--arch", "sm80", "--cuda", "12"]
    env = os.environ | {"PYTHONPATH": str(tmp_path / "ours")}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert f"{compiled} compiled, {2 - compiled} cached" in done.stderr
