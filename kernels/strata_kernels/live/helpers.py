"""The processes that do a program's live compiles, and the sharing of its cores and results among them."""

import contextlib
import functools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import strata_kernels
import strata_matrix
from strata_kernels.format.signature import canonical
from strata_kernels.live.installation import Installation
from strata_kernels.live.slots import Slots
from strata_kernels.lowering.interface import WORKER
from strata_kernels.processes.children import Children
from strata_kernels.processes.job_servers import JobServer, ServerPool

_T = TypeVar("_T")
_PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONHOME", "TRITON_BACKENDS_IN_TREE")  # a job brings its own settings
_RESULTS_KEPT = 256
_log = logging.getLogger(__name__)


class Helpers:
    """Any thread may use them."""

    def __init__(self, installation: Installation, children: Children, jobs: int) -> None:
        self.slots = Slots(jobs)
        self.installation = installation
        self.children = children
        self.env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        folders = filter(None, (installation.triton, installation.older_triton))
        self.pools = {folder: ServerPool(functools.partial(self._start, folder)) for folder in folders}
        self._results: dict[str, Future[Any]] = {}
        self._releases: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._said: set[str] = set()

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
            with self.slots.lent():
                wait([future])
        result: _T = future.result()
        return result

    def ahead(self, work: Callable[[], object]) -> None:
        """If a core is idle, it starts a job whose result `once` may soon be asked for."""

        def run() -> None:
            with contextlib.suppress(Exception):  # whoever wants the result meets the failure again
                work()
            self.slots.give_back()

        if self.slots.take(waits=False):
            threading.Thread(target=run, name="strata-kernels compile", daemon=True).start()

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

    def release_of(self, ptxas: Path) -> str | None:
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


def _python() -> str:
    """In a program that embeds Python, `sys.executable` may be that program."""
    if os.path.basename(sys.executable or "").startswith("python"):
        return sys.executable
    return os.path.join(sys.base_exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
