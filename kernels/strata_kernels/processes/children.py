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
from typing import Any, BinaryIO, NamedTuple

from strata_kernels.errors import StrataError

DEFAULT_TIME_LIMIT = 600
EXTENSION_TIME_LIMIT = 3600  # one of their files may hold hundreds of kernels
_log = logging.getLogger(__name__)


class CompileError(StrataError):
    """One image failed, and might not on another try. A build goes on, so that all failures are reported together."""


class StoppedError(StrataError):
    """The build is ending, so no child is started."""


class Knobs(NamedTuple):
    """What a user changes the limits with."""

    jobs: str = "--jobs"
    time_limit: str = "--timeout"


class Children:
    """The processes of a build, or of a program's live compiles. At most `jobs` calls of `run` have one at a time."""

    def __init__(self, time_limit: int = DEFAULT_TIME_LIMIT, jobs: int | None = None, knobs: Knobs = Knobs()) -> None:  # noqa: B008
        self.time_limit = time_limit
        self._knobs = knobs
        self._slot = threading.Semaphore(jobs) if jobs else contextlib.nullcontext()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._stopped = False

    def why_died(self, status: int) -> str:
        """The cause of a death by this signal."""
        if status == signal.SIGKILL:
            advice = f"Lower {self._knobs.jobs}, or use a smaller tile"
            return f"was killed, most likely because it ran out of memory. {advice}"
        if status == signal.SIGXFSZ:
            return "could not write a file that large. Raise the limit (ulimit -f)"
        return f"aborted ({signal.Signals(status).name})"

    def why_timed_out(self) -> str:
        advice = f"Raise {self._knobs.time_limit}, or give a Triton kernel a smaller tile"
        return f"was stopped at the time limit of {self.time_limit} s. {advice}"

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
        self,
        command: Sequence[str | Path],
        *,
        cwd: Path,
        env: Mapping[str, str],
        name: str | None = None,
        files: Sequence[BinaryIO] = (),
    ) -> tuple[int, str]:
        """The exit status and all output. Raises CompileError if the child dies or runs out of time."""
        name = name or Path(command[0]).name
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        passed = [file.fileno() for file in files]
        with (
            self._slot,
            self.start(command, cwd=cwd, env={**env, "TMPDIR": str(cwd)}, pass_fds=passed, **pipes) as child,
        ):
            try:
                output = child.communicate(timeout=self.time_limit)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                raise CompileError(f"{name} {self.why_timed_out()}.") from None
            finally:
                self.end(child)
        _log.debug("%s ended with status %d%s", name, child.returncode, output and f":\n{output.rstrip()}")
        if child.returncode < 0:
            raise CompileError(f"{name} {self.why_died(-child.returncode)}.\n{output[-600:]}".rstrip())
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
