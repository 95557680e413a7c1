import os
import pickle
import subprocess
import sys

import pytest

from strata_build.errors import InputError
from strata_kernels import CacheError
from support.projects import strata_build
from support.sources import COPY, COPY_TOML


@pytest.mark.parametrize("kind", [CacheError, InputError])
def test_an_error_keeps_its_cause_and_command_apart(kind):
    error = pickle.loads(pickle.dumps(kind("The folder 'Run: it' is empty.", command="pip install it")))
    assert error.cause == "The folder 'Run: it' is empty."
    assert error.command == "pip install it"
    assert str(error) == "The folder 'Run: it' is empty. Run: pip install it"
    assert kind("Gone.").command is None
    assert str(kind("Gone.")) == "Gone."


@pytest.mark.parametrize("command", [["strata_build", "matrix"], ["strata_kernels.cli", "doctor"]])
def test_a_traceback_is_shown_only_when_asked_for(command):
    program, name = command
    for words, shown in [([name], False), ([name, "--traceback"], True), (["--traceback", name], True)]:
        done = subprocess.run([sys.executable, "-m", program, *words, "--arch", "sm57"], capture_output=True, text=True)
        assert done.returncode == 2
        assert ("Traceback" in done.stderr) == shown
        assert done.stderr.splitlines()[-1] == "error: Unknown arch sm57. Did you mean sm75?"


def test_verbose_says_why_a_config_was_passed_over(project):
    project.write(
        COPY_TOML.replace("constants = { BLOCK = [64] }", "configs = [{ BLOCK = 48 }, { BLOCK = 64 }]"), kernels_py=COPY
    )
    assert "must be a power of 2" in project.build("sm80", "--verbose").err
    assert "must be a power of 2" not in project.build("sm80").err
    assert strata_build("--verbose", "matrix").status == 0


def test_a_reader_that_leaves_early_causes_no_traceback(sample_wheel):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "strata_build", "report", sample_wheel("sm75-cu12")]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 141
    assert done.stderr == b""
