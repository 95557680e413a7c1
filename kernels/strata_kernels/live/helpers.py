"""The compiler driver's `Compilers` for a live compile: the program's own Triton and ptxas, in helper processes."""

import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import strata_kernels
import strata_matrix
from strata_kernels.errors import StrataError
from strata_kernels.format.entries import AppliedLowering
from strata_kernels.format.signature import canonical
from strata_kernels.live.installation import VOLTA_VARIABLE, Installation
from strata_kernels.lowering.assembling import assemble
from strata_kernels.lowering.interface import (
    WORKER,
    BackEndJob,
    BackEndOutput,
    Cubin,
    LoweredPtx,
    RefusedError,
    Releases,
    raise_failure,
)
from strata_kernels.lowering.model import Task
from strata_kernels.processes.children import Children
from strata_kernels.processes.job_servers import JobServer, NoServerError, ServerPool
from strata_kernels.runtime import driver
from strata_matrix import CELLS, Arch, Cell, Version

_T = TypeVar("_T")
_PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONHOME", "TRITON_BACKENDS_IN_TREE")  # a job brings its own settings
_RESULTS_KEPT = 256
_log = logging.getLogger(__name__)


class Helpers:
    """Any thread may use them."""

    def __init__(self, installation: Installation, children: Children, jobs: int) -> None:
        self.slots = threading.Semaphore(jobs)  # a compile holds one while it has work of its own
        self.installation = installation
        self.children = children
        self.env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        folders = filter(None, (installation.triton, installation.older_triton))
        self.pools = {folder: ServerPool(functools.partial(self._start, folder)) for folder in folders}
        self._results: dict[str, Future[Any]] = {}
        self._releases: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._said: set[str] = set()

    def compilers_for(self, arch: Arch) -> "tuple[Cell, LiveCompilers] | None":
        """With the ptxas that Triton would use, unless only another of its own suits this arch and driver."""
        bundled = Path(self.installation.triton, "backends/nvidia/bin")
        chosen = sys.modules["triton.backends.nvidia.compiler"].get_ptxas(arch.number).path
        for ptxas in (Path(chosen), bundled / "ptxas", bundled / "ptxas-blackwell"):
            if (release := self._release_of(ptxas)) and (version := Version.parse(release)) >= arch.first_cuda:
                for cell in CELLS:
                    if cell.arch == arch and cell.cuda.major == version.major <= driver.driver_version().major:
                        return cell, LiveCompilers(self, arch, ptxas, release)
        return None

    def once(self, job: Any, work: Callable[[], _T]) -> _T:
        """An autotuner's configs often differ only in what an old card ignores, and then share their jobs."""
        key = canonical(job)
        ours: Future[_T] = Future()
        with self._lock:
            future = self._results.setdefault(key, ours)
            if len(self._results) > _RESULTS_KEPT:
                del self._results[next(iter(self._results))]
        if future is ours:
            try:
                ours.set_result(work())
            except BaseException as error:
                ours.set_exception(error)
                self._results.pop(key, None)
        elif not future.done():
            self.slots.release()
            wait([future])
            self.slots.acquire()
        result: _T = future.result()
        return result

    def rest(self) -> None:
        """Frees what an idle program should not hold."""
        with self._lock:
            self._results.clear()
        for pool in self.pools.values():
            pool.close()

    def say_once(self, message: str) -> None:
        with self._lock:
            is_new = message not in self._said
            self._said.add(message)
        if is_new:
            _log.warning("strata-kernels: %s", message)

    def _release_of(self, ptxas: Path) -> str | None:
        if str(ptxas) not in self._releases:
            report = self.children.run([ptxas, "--version"], cwd=Path("/"), env=self.env)[1] if ptxas.is_file() else ""
            found = re.search(r", V(\d+\.\d+\.\d+)", report)
            self._releases[str(ptxas)] = found[1] if found else None
        return self._releases[str(ptxas)]

    def _start(self, triton: str) -> JobServer:
        """Without `site`, a helper runs none of the start-up hooks of the program's environment."""
        packages = {"triton": Path(triton)}
        packages |= {package.__name__: Path(package.__path__[0]) for package in (strata_matrix, strata_kernels)}
        path = [entry for entry in sys.path if os.path.isabs(entry)]
        home = os.path.dirname(triton)  # where its metadata is
        path = [*path, home] if triton == self.installation.triton else [home, *path]
        env = self.env | {"PYTHONPATH": os.pathsep.join(path)}
        return JobServer("Triton", [_python(), "-S", "-P", "-B"], WORKER, packages, env, self.children)


class LiveCompilers:
    """For one arch."""

    def __init__(self, helpers: Helpers, arch: Arch, ptxas: Path, release: str) -> None:
        self._helpers = helpers
        self._ptxas = ptxas
        self._older = helpers.installation.older_triton if arch.matmul_triton else None
        older = _release_in(self._older, str(arch.matmul_triton)) if self._older else None
        self.releases = Releases(sys.modules["triton"].__version__, older, Version.parse(release), release)
        self.lacked_older = False  # a kernel would have been faster with the older back end

    def run_back_end(self, job: BackEndJob, *, older: bool) -> BackEndOutput:
        if not (folder := self._older if older else self._helpers.installation.triton):
            self.lacked_older = True
            raise RefusedError("needs an older Triton's back end", by_compiler=True)
        message = {"job": asdict(job)}
        pool = self._helpers.pools[folder]
        try:
            return BackEndOutput.from_answer(self._helpers.once([folder, message], lambda: pool.run(message)))
        except NoServerError as error:
            if not older:
                raise
            cause = str(error).splitlines()[-1]
            raise StrataError(
                f"The Triton that {VOLTA_VARIABLE} names cannot run: {cause} Install it with this Python."
            ) from None

    def lower_ptx(self, ptx: str, lowerings: Sequence[str], task: Task) -> LoweredPtx:
        """In a helper, since the program's threads would only take turns at it."""
        message = {"ptx": ptx, "lowerings": lowerings, "task": task}
        pool = self._helpers.pools[self._helpers.installation.triton]
        raise_failure(answer := self._helpers.once(message, lambda: pool.run(message)))
        return LoweredPtx(answer["text"], list(map(AppliedLowering._make, answer["lowerings"])), answer["opcodes"])

    def assemble(self, ptx: str, target: str, flags: list[str]) -> Cubin:
        helpers = self._helpers
        job = str(self._ptxas), ptx, target, flags
        return helpers.once(job, lambda: assemble(self._ptxas, ptx, target, flags, helpers.env, helpers.children))


def _python() -> str:
    """In a program that embeds Python, `sys.executable` may be that program."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    return os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))


def _release_in(folder: str, wanted: str) -> str:
    home = Path(folder).parent
    for metadata in home.glob(f"triton-{wanted}.*.dist-info"):
        return metadata.stem.removeprefix("triton-")
    raise StrataError(
        f"{VOLTA_VARIABLE} names {home}, which has no Triton {wanted}. Unset it, or install that there.",
        command=f'pip install --no-deps --target "{home}" "triton=={wanted}.*"',
    )
