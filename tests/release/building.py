"""Real builds of the tiny project, each in a process of its own, with its own store."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from strata_build.execution.lending import PACKAGES

TINY = Path(__file__).with_name("tiny")
PYTHONPATH = os.pathsep.join(str(folder.parent) for folder in PACKAGES.values())
PATIENCE = 90  # seconds; only a hang should reach it
_MAIN = "\nimport sys\nfrom strata_build.commands.main import main\nsys.exit(main())"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def wheels_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.whl")}


def processes_of(leader):
    """The living processes of the session that `leader` began, orphans included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def end_session(leader):
    for process in processes_of(leader):
        with contextlib.suppress(psutil.Error):
            process.kill()
    leader.communicate()


def triton_compiles(leader):
    """The forks that are compiling a Triton job."""
    workers = {}
    for process in processes_of(leader):
        with contextlib.suppress(psutil.Error):
            if any(name in " ".join(process.cmdline()) for name in ("triton.worker", "front_end_child")):
                workers[process] = process.ppid()
    return [process for process, parent in workers.items() if parent in {each.pid for each in workers}]


class Bench:
    def __init__(self, folder, store_from=None):
        self.project, self.store, self.out, self.scratch = (folder / name for name in ("src", "store", "dist", "tmp"))
        shutil.copytree(TINY, self.project)
        self.scratch.mkdir()
        if store_from:
            shutil.copytree(store_from.store, self.store)
        self._started = []

    def edit(self, file, old, new):
        text = (self.project / file).read_text()
        assert old in text
        (self.project / file).write_text(text.replace(old, new))

    def drop_library(self):
        """nvcc takes longer than all the rest."""
        self.edit("strata.toml", 'min-arch = "sm61"', 'min-arch = "sm90"')

    def entries(self):
        """An entry that is written again gets another inode."""
        return {path: path.stat().st_ino for path in self.store.glob("v1/*/[0-9a-f]*")}

    def start(self, *arguments, arch="sm80", prelude="", **options):
        command = [sys.executable, "-B", "-c", prelude + _MAIN, "wheel", self.project, "--arch", arch, "--json"]
        env = os.environ | {"PYTHONPATH": PYTHONPATH, "STRATA_BUILD_STORE": self.store, "TMPDIR": self.scratch}
        build = subprocess.Popen(
            [*command, "--out", self.out, "--jobs", "2", *arguments],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            # A shell that starts the tests in the background has them ignore it.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **options,
        )
        self._started.append(build)
        return build

    @staticmethod
    def finish(build, status=0):
        out, err = build.communicate(timeout=PATIENCE)
        assert build.returncode == status, err
        assert "Traceback" not in err, err
        return SimpleNamespace(**json.loads(out or "{}"), err=err)

    def build(self, *arguments, status=0, **options):
        return self.finish(self.start(*arguments, **options), status)

    def close(self):
        for build in self._started:
            if not build.stdout.closed or processes_of(build):
                end_session(build)
