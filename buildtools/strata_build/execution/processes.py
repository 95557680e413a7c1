"""Child processes: each in a group of its own, with a time limit, and none left behind."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from strata_build.errors import BuildError

DEFAULT_TIME_LIMIT = 600
EXTENSION_TIME_LIMIT = 3600  # one of their files may hold hundreds of kernels
_log = logging.getLogger(__name__)


class CompileError(BuildError):
    """One image failed. The rest of the build goes on, so that all failures are reported together."""


class StoppedError(BuildError):
    """The build is ending, so no child is started."""


def why_died(status: int) -> str:
    """The cause of a death by this signal."""
    if status == signal.SIGKILL:
        return "was killed, most likely because it ran out of memory. Lower --jobs, or use a smaller tile"
    if status == signal.SIGXFSZ:
        return "could not write a file that large. Raise the limit (ulimit -f)"
    return f"aborted ({signal.Signals(status).name})"


def why_timed_out(seconds: int) -> str:
    return f"was stopped at the time limit of {seconds} s. Raise --timeout, or give a Triton kernel a smaller tile"


class Children:
    """The processes of one build. At most `jobs` calls of `run` have one at a time."""

    def __init__(self, time_limit: int = DEFAULT_TIME_LIMIT, jobs: int | None = None) -> None:
        self.time_limit = time_limit
        self._slot = threading.Semaphore(jobs) if jobs else contextlib.nullcontext()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def start(self, command: Sequence[str | Path], **options: Any) -> "subprocess.Popen[bytes]":
        _log.debug("Running %s", shlex.join(map(str, command)))
        with self._lock:
            if self._stopped:
                raise StoppedError("The build was stopped.")
            child: subprocess.Popen[bytes] = subprocess.Popen(command, process_group=0, **options)
            self._running.add(child)
        return child

    def end(self, child: "subprocess.Popen[bytes]") -> None:
        with self._lock:
            self._running.discard(child)
        _kill(child)
        child.wait()

    def run(
        self, command: Sequence[str | Path], *, cwd: Path, env: Mapping[str, str], name: str | None = None
    ) -> tuple[int, str]:
        """The exit status and all output. Raises CompileError if the child dies or runs out of time."""
        name = name or Path(command[0]).name
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with self._slot, self.start(command, cwd=cwd, env={**env, "TMPDIR": str(cwd)}, **pipes) as child:
            try:
                output = child.communicate(timeout=self.time_limit)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise CompileError(f"{name} {why_timed_out(self.time_limit)}.") from None
            finally:
                self.end(child)
        _log.debug("%s ended with status %d%s", name, child.returncode, output and f":\n{output.rstrip()}")
        if child.returncode < 0:
            raise CompileError(f"{name} {why_died(-child.returncode)}.\n{output[-600:]}".rstrip())
        return child.returncode, output

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running = list(self._running)
        # All are killed before any is waited for, so that a second Ctrl-C spares none.
        for child in running:
            _kill(child)
        for child in running:
            self.end(child)


def _kill(child: "subprocess.Popen[bytes]") -> None:
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
