"""Leads an activated program's runs of nvcc to the stand-in, and hears of their misses."""

import atexit
import contextlib
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from strata_kernels.activation import compiler_log, compiler_stand_in
from strata_kernels.activation.active import Active
from strata_kernels.activation.compiler_runs import HeldRuns
from strata_kernels.errors import DriverError, MissError, UnsupportedError
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.patches import Patches
from strata_kernels.interop.toolkit import Toolkit, set_environment, torchs_cuda_major
from strata_kernels.runtime.cache import Cache, loaded_cudart_major
from strata_kernels.runtime.driver import driver_version
from strata_kernels.runtime.libraries import open_needed
from strata_kernels.runtime.local_cache import user_cache
from strata_matrix import Version


class CompilerServer:
    def __init__(self, active: Callable[[], Active], patches: Patches) -> None:
        self._active = active
        self._patches = patches
        self._log = os.path.join(tempfile.gettempdir(), f"strata-{os.urandom(12).hex()}.log")
        self._reader = compiler_log.LogReader(self._log)
        self._hearing = threading.Lock()
        self._process = os.getpid()
        self._set({compiler_log.VARIABLE: self._log})
        # A program hides what its compiler prints, so a miss is told as the compiler ends, or else as the program does.
        patches.wrap(subprocess.Popen, "wait", self._wait)
        patches.on_undo(self._close)
        atexit.register(self._close)

    def update(self) -> None:
        """After each change to what is active."""
        active = self._active()
        try:
            driver = driver_version()
        except DriverError:
            driver = None
        cells = [manifest for cache in active.caches for manifest in _cells_of(cache, driver)]
        strict = [cache.installed.project for cache in active.strict]
        folders = [manifest.folder for manifest in cells]
        policy = compiler_stand_in.Policy(folders, str(driver or ""), active.may_compile, strict, active.recording)
        toolkit = Toolkit.of_machine(compiler_stand_in.__name__, policy)
        held = HeldRuns(cells, driver)
        toolkit = toolkit._replace(answers=held.answers())
        self._set(toolkit.variables(self._write(toolkit)))
        _open_cuda_libraries(held.needed())

    def _set(self, variables: dict[str, str]) -> None:
        before = set_environment(variables)
        self._patches.on_undo(
            lambda: set_environment({name: before[name] for name in before if os.environ.get(name) == variables[name]})
        )

    def _write(self, toolkit: Toolkit) -> str:
        # Programs put their compiler's path into shell commands as it is.
        if (cache := user_cache()).limit and shlex.quote(cache.folder) == cache.folder:
            with contextlib.suppress(OSError):
                return toolkit.write(os.path.join(cache.folder, "toolkits"))
        scratch = tempfile.TemporaryDirectory(prefix="strata-", ignore_cleanup_errors=True)
        self._patches.on_undo(scratch.cleanup)
        return toolkit.write(scratch.name)

    def _wait(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        status = original(*args, **kwargs)
        self._hear()
        return status

    def _hear(self) -> None:
        if os.getpid() != self._process:  # the process that it was forked from will
            return
        with self._hearing:
            events = self._reader.news()
        for event, text in events:
            if event != compiler_log.SERVED:
                error = (MissError if event == compiler_log.MISSED else UnsupportedError)(text)
                self._active().miss(error, _recorded_already, None, "A run of the compiler is not served.")

    def _close(self) -> None:
        atexit.unregister(self._close)
        self._hear()
        if os.getpid() == self._process:
            with contextlib.suppress(OSError):
                os.unlink(self._log)


def _recorded_already() -> NoReturn:
    raise NotAValueError("the stand-in records its own misses")


def _cells_of(cache: Cache, driver: Version | None) -> Iterator[Manifest]:
    """Those of one CUDA major. A command names its own arch, so no GPU is asked, and the program may still fork."""
    installed = cache.installed
    versions = {installed.version} if installed.version else {each.version for each in installed.manifests}
    usable = [
        manifest
        for manifest in installed.manifests
        if {manifest.version} == versions
        and not (driver and driver < manifest.cell.driver_floor)
        and manifest.has_compiler_runs
    ]
    wanted = loaded_cudart_major() or torchs_cuda_major()
    major = max((each.cell.cuda.major for each in usable), key=lambda major: (major == wanted, major), default=None)
    return (manifest for manifest in usable if manifest.cell.cuda.major == major)


def _open_cuda_libraries(sonames: set[str]) -> None:
    """The program loads a served library by itself, and no toolkit's folder is there to find these in."""
    for soname in sorted(sonames):
        with contextlib.suppress(OSError):  # loading the library will say so
            open_needed(soname)
