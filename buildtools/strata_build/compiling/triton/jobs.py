"""Self-contained Triton compile jobs, and the local workers that run them."""

import json
import re
import signal
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from strata_build.compiling.ptx import opcodes
from strata_build.compiling.ptxas import assemble
from strata_build.execution.processes import Children, CompileError, why_died, why_timed_out
from strata_build.store import Entry, key_of
from strata_build.store.own_code import code_hash
from strata_build.toolchains import CudaToolchain, LockedPython
from strata_matrix import PLATFORMS

_WORKER = Path(__file__).with_name("worker.py")
_WORKER_HASH = code_hash(f"{__package__}.worker")  # it is run and not imported, so the store cannot find it
_OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory", re.IGNORECASE)


@dataclass(frozen=True)
class TritonJob:
    """Plain data: running it needs neither the project nor torch."""

    platform: str
    triton: str
    arch: int
    ptx_version: int
    identity: str
    units: list[dict[str, Any]]
    functions: dict[str, Any]
    signature: dict[str, Any]
    constants: dict[str, Any]
    options: dict[str, Any]

    @property
    def python(self) -> LockedPython:
        return LockedPython(PLATFORMS[self.platform])

    @property
    def key(self) -> str:
        """The identity stands for the units, so that a comment or a move recompiles nothing."""
        settings = [sorted(part.items()) for part in (self.signature, self.constants, self.options)]
        compiler = self.python.triton(self.triton).identity
        return key_of("ptx", _WORKER_HASH, compiler, self.arch, self.ptx_version, self.identity, settings)


class TritonRunner(Protocol):
    def run(self, job: TritonJob) -> Entry:
        """The PTX with the compiler's figures, or an entry whose facts hold an "error" that would happen again.

        Raises CompileError for a failure that might not: the time limit, or want of memory.
        """

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        """The cubin with ptxas's figures. It fails as `run` does."""


class LocalWorkers:
    """Keeps a worker for each thread and Triton, since importing Triton costs as much as a small compile."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._idle: defaultdict[str, list[subprocess.Popen[bytes]]] = defaultdict(list)

    def run(self, job: TritonJob) -> Entry:
        answer = self._ask(job)
        name, said = f"Triton {job.triton}", answer.pop("said")
        if status := answer.get("status"):
            if status == -signal.SIGALRM:
                raise CompileError(f"{name} {why_timed_out(self._children.time_limit)}")
            if _OUT_OF_MEMORY.search(said) or status == -signal.SIGKILL:
                raise CompileError(f"{name} {why_died(signal.SIGKILL)}")
            if -status not in (signal.SIGABRT, signal.SIGSEGV):
                raise CompileError(f"{name} was stopped from outside (status {status}). Build again")
            return Entry({"error": f"{name}, which {why_died(-status)}{said and ': '}{said}"})
        if "error" in answer:
            error = f"{name}: {answer['error']}{said and ': '}{said}"
            if answer["transient"]:
                raise CompileError(error)
            return Entry({"error": error})
        ptx = answer.pop("ptx")
        return Entry(answer | {"opcodes": opcodes(ptx)}, ptx.encode())

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        return assemble(ptx, target, flags, toolchain, self._children)

    def close(self) -> None:
        for idle in list(self._idle.values()):
            for worker in list(idle):
                with worker:  # closes its pipes
                    self._children.end(worker)

    def _ask(self, job: TritonJob) -> dict[str, Any]:
        try:
            worker = self._idle[job.triton].pop()
        except IndexError:
            worker = self._start(job)
        assert worker.stdin and worker.stdout and worker.stderr
        try:
            worker.stdin.write(json.dumps(vars(job) | {"time_limit": self._children.time_limit}).encode() + b"\n")
            worker.stdin.flush()
            answer: dict[str, Any] = json.loads(worker.stdout.readline())
        except (OSError, ValueError):
            self._children.end(worker)
            last_words = worker.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CompileError(f"Triton {job.triton}'s worker {last_words or why_died(signal.SIGKILL)}") from None
        self._idle[job.triton].append(worker)
        return answer

    def _start(self, job: TritonJob) -> "subprocess.Popen[bytes]":
        env = job.python.env(job.triton) | {"TRITON_DISABLE_LINE_INFO": "1", "TMPDIR": tempfile.gettempdir()}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return self._children.start([*job.python.command(), _WORKER], env=env, cwd="/", **pipes)
