"""Activation: takes Triton's launches while any project is active, and hands each to the served form of its kernel."""

import functools
import os
import threading
from typing import TYPE_CHECKING, Any

from strata_kernels.activation.active import Active
from strata_kernels.activation.serving import ServedKernel
from strata_kernels.errors import CacheError, DriverError, StrataError, install_command
from strata_kernels.format.signature import Arguments, triton_kind
from strata_kernels.interop.device_queries import answer_as, real_device
from strata_kernels.interop.triton.compiles import take_compiles
from strata_kernels.interop.triton.launches import Interceptor, run_config, unwrap
from strata_kernels.runtime.cache import Cache, load, replayed_arch
from strata_kernels.runtime.discovery import SHIPPED, installed_projects
from strata_kernels.runtime.driver import Device, driver_version
from strata_matrix import arch_for

if TYPE_CHECKING:
    from strata_kernels.activation.compiled import CompiledServer
    from strata_kernels.activation.compilers import CompilerServer
    from strata_kernels.activation.extensions import ExtensionServer
    from strata_kernels.live.images import Live


POLICIES = ("compile", "warn", "error")
_server: "Server | None" = None
_is_switched_off = False  # the program's last word was `deactivate`


def activate(
    project: str | None = None,
    on_miss: str | None = None,
    *,
    record_misses: str | os.PathLike[str] | None = None,
    strict: bool = False,
) -> None:
    """Serves Triton's launches from installed wheels from now on, and compiles the rest for this card.

    It also answers torch's and TVM-FFI's `load` and `load_inline`, and the program's runs of nvcc, if the wheels hold
    such things.

    Several projects may be active at once. The options of the last call hold for all of them.

    Args:
        project: The name of a project's main wheel. By default, every installed project is activated.
        on_miss: What happens to a launch that the wheels lack. With "compile", it gets a live compile, or the result of
            an earlier one. With "warn", it does so with a `MissWarning`. With "error", it raises `MissError`. The
            default is "warn" if a project is named, and "compile" if none is.
        record_misses: A recording to which each such launch is appended.
        strict: Makes a miss an error for this project's own kernels and extensions, whatever `on_miss` is.

    Raises:
        UnknownReleaseError: Triton is a release that this strata-kernels does not know. If Triton is not imported
            yet, its import raises this.
    """
    global _server, _is_switched_off
    if on_miss is None:
        on_miss = "compile" if project is None else "warn"
    if on_miss not in POLICIES:
        raise StrataError(f"on_miss is {on_miss!r}. Choose one of: {', '.join(POLICIES)}.")
    if record_misses and not os.path.isdir(folder := os.path.dirname(os.path.realpath(record_misses))):
        raise StrataError(f"record_misses names a file in {folder}, and there is no such folder. Create it first.")
    if project is None:
        if strict:
            raise StrataError('strict=True is about one project, so name it. For all of them, pass on_miss="error".')
        caches = [load(name) for name in installed_projects() if name != SHIPPED]  # ours are launched by name
    else:
        caches = [load(project)]
        if (strict or on_miss == "error") and not (caches[0].installed.manifests or caches[0].installed.unreadable):
            raise CacheError(f"No wheel of {project} is installed.", command=install_command(project))
    _server = _server or Server()
    _server.was_asked = True
    _is_switched_off = False
    _server.add(caches, on_miss, os.path.abspath(record_misses) if record_misses else None, strict=strict)


def activate_unasked(project: str, on_miss: str | None, recording: str | None) -> None:
    """For a library that is being imported. Whatever the program has said itself stays in force."""
    global _server
    if _is_switched_off:
        return
    cache = load(project)
    if _server:
        _server.add_quietly(cache)
    elif on_miss or recording:
        activate(project, on_miss or "compile", record_misses=recording)
    elif (cache.installed.manifests or cache.installed.unreadable) and _has_nvidia_driver():
        _server = Server()
        _server.add([cache], "compile", None, strict=False)


def _has_nvidia_driver() -> bool:
    """Without one, Triton is left to its other back ends. CUDA is not started, so the program may still fork."""
    try:
        return bool(driver_version())
    except DriverError:
        return False


def deactivate() -> None:
    """Undoes every `activate`: Triton and torch are as they were, and Triton compiles its own kernels again.

    Images that were loaded stay loaded, since a captured CUDA graph may use them. With nothing active, it does nothing.
    """
    global _server, _is_switched_off
    if _server:
        _server.stop()
    _server = None
    _is_switched_off = True


class Server(Interceptor):
    offers_shortcuts = True
    was_asked = False  # by the program or its user, and not only by the import of a library

    def __init__(self) -> None:
        self._card = _replayed_card()
        self._live = functools.cache(self._start_live)
        self._active = Active((), (), "warn", None, self, self._live)
        self._making = threading.RLock()  # two threads at a kernel's first launch must share what they find
        self._patches = [self.install()]
        try:
            self._patches.append(answer_as(self._card))
            take_compiles(self._patches[0], self._compile)
        except StrataError:
            self.stop()
            raise

    def add(self, caches: list[Cache], on_miss: str, recording: str | None, *, strict: bool) -> None:
        """A project stays strict until everything is deactivated."""
        before = self._active
        by_project = {cache.installed.project: cache for cache in (*before.caches, *caches)}
        names = {cache.installed.project for cache in (*before.strict, *(caches if strict else ()))}
        strict_ones = tuple(cache for name, cache in by_project.items() if name in names)
        before.ended.append(None)
        self._active = Active(tuple(by_project.values()), strict_ones, on_miss, recording, self, self._live)
        self._patches[0].after_import("torch._inductor", self._meet_inductor)
        for cache in caches:
            if any(manifest.extensions for manifest in cache.installed.manifests):
                self._extensions.add(cache)
        manifests = (manifest for cache in self._active.caches for manifest in cache.installed.manifests)
        if any(manifest.has_compiler_runs for manifest in manifests):
            self._compilers.update()

    def add_quietly(self, cache: Cache) -> None:
        """The options stay as they are, and so does a project that is active already."""
        active = self._active
        if all(each.installed.project != cache.installed.project for each in active.caches):
            self.add([cache], active.on_miss, active.recording, strict=False)

    def _start_live(self) -> "Live":
        from strata_kernels.live.images import Live

        return Live(arch_for(self._card.number) if self._card else None)

    def _compile(self, source: Any, target: Any, options: Arguments) -> Any:
        if not self._active.may_compile:
            return None  # no wheel serves a call of `triton.compile`, so none is a miss
        from strata_kernels.live.direct import compile_source

        return compile_source(self._live(), source, target, options)

    @functools.cached_property
    def _extensions(self) -> "ExtensionServer":
        from strata_kernels.activation.extensions import ExtensionServer

        return ExtensionServer(lambda: self._active, self._patches[0])

    @functools.cached_property
    def _compilers(self) -> "CompilerServer":
        from strata_kernels.activation.compilers import CompilerServer

        return CompilerServer(lambda: self._active, self._patches[0])

    @functools.cached_property
    def _inductor(self) -> "CompiledServer":
        from strata_kernels.activation.compiled import CompiledServer

        return CompiledServer(lambda: self._active, self._card)

    def _meet_inductor(self, inductor: Any) -> None:
        self._inductor.meet(self._patches[0], insists=self.was_asked)

    def stop(self) -> None:
        self._active.ended.append(None)
        for patches in reversed(self._patches):
            patches.undo()

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        served = kernel.__dict__.get("_strata")
        if not (served and served.holds_for(kernel)):  # a launch that has no shortcut still needs no lock
            served = self._served(kernel)
        return served.launch(grid, warmup, args, kwargs)

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if warmup or len(tuner.configs) == 1:
            tuner.best_config = tuner.configs[0]
            return run_config(tuner, tuner.best_config, args, dict(kwargs, grid=grid, warmup=warmup))
        if triton_kind(kernel := unwrap(tuner)) != "JITFunction":  # TRITON_INTERPRET is set, and nothing is compiled
            with real_device():
                return self.triton_autotune(tuner, *args, grid=grid, warmup=warmup, **kwargs)
        with self._making:
            known = tuner.__dict__.get("_strata")
            if not (known and known.tuner is tuner and known.served.holds_for(kernel)):
                from strata_kernels.activation.autotuning import ServedAutotuner

                known = tuner._strata = ServedAutotuner(tuner, self._served(kernel))
        return known.run(grid, args, kwargs)

    def _served(self, kernel: Any) -> ServedKernel:
        with self._making:
            known: ServedKernel | None = kernel.__dict__.get("_strata")
            if known and known.holds_for(kernel):
                return known
            kernel._strata = fresh = ServedKernel(kernel, self._active)
            if not fresh.is_unusual:
                self.offer_shortcut(kernel, fresh.dispatcher, fresh.watched, [])
            return fresh


def _replayed_card() -> Device | None:
    sm_count = os.environ.get("STRATA_KERNELS_SM_COUNT") or "0"
    if not sm_count.isdecimal():
        raise StrataError(f"STRATA_KERNELS_SM_COUNT is {sm_count!r}. Give a whole number, or unset it.")
    arch = replayed_arch()
    return Device.typical(arch, int(sm_count)) if arch else None
