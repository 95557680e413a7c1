"""The caller's side of a job server: a Python that stays up between jobs, since its imports cost as much as one."""

import contextlib
import json
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from strata_kernels.format.signature import Json
from strata_kernels.processes.children import Children, CompileError
from strata_kernels.processes.memory_files import memory_file

# Our packages are named one by one: the folder that they are in may hold another Python's libraries.
_START = """
import importlib.util, json, sys
for name, folder in json.loads(sys.argv.pop()).items():
    spec = importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
importlib.import_module(sys.argv.pop()).main()
"""


class NoServerError(CompileError):
    """A server could not start, or ended by itself. No job is at fault."""


class JobServer:
    """Runs `main` of one of our modules, which uses `forking.Channel`. It serves one job at a time."""

    def __init__(
        self,
        name: str,
        python: Sequence[str],
        module: str,
        packages: Mapping[str, Path],
        env: Mapping[str, str],
        children: Children,
        cwd: str = "/",
    ) -> None:
        self._name = name
        self._children = children
        self._log = memory_file()  # a pipe could fill with what a project prints
        folders = json.dumps({package: str(folder) for package, folder in packages.items()})
        self._process = children.start(
            [*python, "-c", _START, module, folders],
            env=env,
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def exchange(self, message: Json) -> Json:
        """Raises CompileError if the server itself has died."""
        assert self._process.stdin and self._process.stdout
        try:
            self._process.stdin.write(json.dumps(message | {"time_limit": self._children.time_limit}).encode() + b"\n")
            self._process.stdin.flush()
            answer: Json = json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            cause = f"{self._name} {self._why_gone()}"
            raise (CompileError if self._process.returncode < 0 else NoServerError)(cause) from None
        return answer

    def run(self, job: Json) -> Json:
        """The job's result, or an "error" that is the job's own. After a crash it is "transient" too.

        Raises CompileError for a failure that is the machine's: the time limit, or too little memory.
        """
        answer = self.exchange(job)
        said = answer.pop("said")
        out_of_memory = answer.pop("out_of_memory")
        status = answer.get("status")
        if not status and "error" not in answer:
            return answer
        if status == -signal.SIGALRM:
            raise CompileError(f"{self._name} {self._children.why_timed_out()}")
        if out_of_memory or status == -signal.SIGKILL:
            raise CompileError(f"{self._name} {self._children.why_died(signal.SIGKILL)}")
        if status and -status not in (signal.SIGABRT, signal.SIGSEGV):
            raise CompileError(f"{self._name} was stopped from outside (status {status}). Try again")
        if status:
            # A failed allocation can look the same, so it is not remembered.
            return {
                "error": f"{self._name}, which {self._children.why_died(-status)}{said and ': '}{said}",
                "transient": True,
            }
        error = f"{self._name}: {answer['error']}{said and ': '}{said}"
        if answer["transient"]:
            raise CompileError(error)
        return {"error": error}

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._children.end(self._process)
        for stream in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                assert stream
                stream.close()

    def _why_gone(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._children.end(self._process)
        if self._process.returncode == -signal.SIGALRM:
            return self._children.why_timed_out()
        if self._process.returncode < 0:
            return self._children.why_died(-self._process.returncode)
        self._log.seek(0)
        return f"ended with: {self._log.read().decode(errors='replace').strip()[-600:]}"


class ServerPool:
    """Starts a server whenever all are busy, and keeps it for later jobs. Any thread may use it."""

    def __init__(self, start: Callable[[], JobServer]) -> None:
        self._start = start
        self._idle: list[JobServer] = []

    def run(self, job: Json) -> Json:
        """As `JobServer.run`."""
        try:
            server = self._take() or self._start()
        except FileNotFoundError as error:
            raise NoServerError(f"{error.filename} could not be started") from None
        try:
            answer = server.run(job)
        except BaseException:
            server.close()  # it may be at work still, or dead
            raise
        self._idle.append(server)
        return answer

    def close(self) -> None:
        """Ends the idle servers. The pool can be used again."""
        while server := self._take():
            server.close()

    def _take(self) -> JobServer | None:
        with contextlib.suppress(IndexError):
            while not (server := self._idle.pop()).is_alive:
                server.close()
            return server
        return None
