"""Takes the place of JITFunction.run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels import _launcher
from strata_kernels.activation.misses import Misses
from strata_kernels.errors import CacheError, MissError, StrataError
from strata_kernels.format.entries import OPTIONS, KernelEntry, Variant
from strata_kernels.format.signature import MISSING, function_reference
from strata_kernels.interop.capture import bind, describe_launch, diversion, diverted, passed_functions
from strata_kernels.interop.device_queries import truthfully
from strata_kernels.interop.source import Export, export
from strata_kernels.runtime import driver
from strata_kernels.runtime.cache import Cache, replayed_arch
from strata_kernels.runtime.loading import Launcher, check_devices, make_launcher
from strata_kernels.runtime.matching import Call, choose_variant, matching_variants
from strata_kernels.runtime.selection import Selection

Found = tuple[Selection, Variant]


class _Active:
    def __init__(self) -> None:
        self.caches: list[Cache] = []
        self.misses = Misses("warn", None)
        self.generation = 0  # what was resolved under an earlier one is resolved again
        self.triton_run: Callable[..., Any]

    def add(self, cache: Cache, policy: str, recording: str | None) -> None:
        self.caches = [*(other for other in self.caches if other is not cache), cache]
        self.misses = Misses(policy, recording)
        self.generation += 1

    def miss(self, error: StrataError, describe: Callable[[], dict[str, Any]], device: int) -> None:
        self.misses.handle(error, describe, lambda: str(replayed_arch() or f"sm{driver.device(device).number}"))

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Triton as usual."""
        with truthfully(), diverted(self.triton_run):
            yield


ACTIVE = _Active()


def make_dispatcher(kernel: Any, by_value: list[str], resolve: Callable[[dict[str, Any], int], Any]) -> Any:
    from triton.backends.nvidia.compiler import CUDAOptions

    params = {param.name: param for param in kernel.params}
    names = tuple(dict.fromkeys([*params, *OPTIONS, *CUDAOptions.__dataclass_fields__, *by_value]))
    constant = tuple(name not in params or params[name].is_constexpr or name in by_value for name in names)
    defaults = tuple(params[name].default if name in params and params[name].has_default else MISSING for name in names)
    return _launcher.Dispatcher(kernel.__name__, names, constant, defaults, len(params), resolve)


class ServedKernel:
    """One jitted function. Its source is hashed at its first launch, and its globals are watched from then on."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.generation, self.source = kernel, ACTIVE.generation, kernel.src
        self.watched: list[tuple[Any, str, Any]] = []
        self._exports: dict[tuple[int, ...], Export] = {}
        self.dispatcher = make_dispatcher(kernel, [], self._resolve)

    def find(self, bound: dict[str, Any], device: int, *, explain: bool = True) -> Found:
        """Raises MissError or CacheError. Finding the nearest variant reads them all, so it can be left out."""
        reference = function_reference(self.kernel)
        errors: list[StrataError] = []
        for cache in ACTIVE.caches:
            try:
                selection = cache.selection(device)
                entries = selection.manifest.kernels_of(reference)
            except CacheError as error:
                errors.append(error)
                continue
            for entry in entries:
                try:
                    return selection, self._variant(cache, selection, entry, bound, explain)
                except MissError as error:
                    errors.insert(0, error)
        projects = " or ".join(cache.installed.project for cache in ACTIVE.caches)
        raise errors[0] if errors else MissError(f"{reference} is not in {projects}. Record it, and build again.")

    def _variant(
        self, cache: Cache, selection: Selection, entry: KernelEntry, bound: dict[str, Any], explain: bool
    ) -> Variant:
        manifest = selection.manifest
        if entry.left_out:
            raise MissError(f"{entry.name} is not built for {manifest.cell.arch}: {entry.left_out}")
        edited = MissError(
            f"The source of {entry.name} differs from what {manifest.project} {manifest.version} was built from: its "
            "body, a helper that it calls, or a global constant that it reads. Build the wheels again."
        )
        constexprs = [param.name for param in self.kernel.params if param.is_constexpr]
        if (entry.parameters, entry.constexprs) != (self.kernel.arg_names, constexprs):
            raise edited
        unset = {
            name: value for name, value in OPTIONS.items() if name not in entry.parameters and bound.get(name) is None
        }
        call = Call(entry, bound | unset)
        # Triton's own defaults hold here, not the lone values that a project declares.
        if absent := [name for name in constexprs if name not in bound]:
            raise MissError(f"{entry.name} needs a value for {', '.join(absent)}.")
        matching = matching_variants(manifest, call)
        if not matching and not explain:
            raise MissError(f"{entry.name} has no such variant.")
        if matching and matching[0].source != self._export(bound).identity:
            raise edited
        return choose_variant(manifest, call, lambda variant: cache.why_not(selection, variant), matching)

    def _export(self, bound: dict[str, Any]) -> Export:
        functions = passed_functions(bound)
        key = tuple(map(id, functions))
        if key not in self._exports:
            self._exports[key] = export(self.kernel, functions)
            self.watched += self._exports[key].watched
        return self._exports[key]

    def _resolve(self, bound: dict[str, Any], device: int) -> Launcher:
        check_devices(self.kernel.__name__, bound)
        try:
            return make_launcher(*self.find(bound, device))
        except (MissError, CacheError) as error:
            ACTIVE.miss(error, lambda: describe_launch(self.kernel, bound), device)
        return self._compile

    def _compile(self, grid: Any, bound: dict[str, Any], warmup: bool = False) -> Any:
        hooks, self.kernel.pre_run_hooks = self.kernel.pre_run_hooks, []  # they have run
        try:
            with truthfully():
                return ACTIVE.triton_run(self.kernel, grid=grid, warmup=warmup, **bound)
        finally:
            self.kernel.pre_run_hooks = hooks

    def warm_up(self, grid: Any, bound: dict[str, Any]) -> Any:
        device = driver.device_ordinal()
        try:
            make_launcher(*self.find(bound, device))
        except (MissError, CacheError) as error:
            ACTIVE.miss(error, lambda: describe_launch(self.kernel, bound), device)
            return self._compile(grid, bound, warmup=True)
        return None


def served(kernel: Any) -> ServedKernel:
    known: ServedKernel | None = kernel.__dict__.get("_strata")
    if known and known.generation == ACTIVE.generation and known.source is kernel.src:
        for scope, name, value in known.watched:
            if scope.get(name, MISSING) is not value:
                break
        else:
            return known
    kernel._strata = fresh = ServedKernel(kernel)
    return fresh


def intercept(jit_function: Any) -> None:
    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if sink := diversion.sink:
            return sink(self, *args, grid=grid, warmup=warmup, **kwargs)
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        if warmup:
            return served(self).warm_up(grid, bind(self, args, kwargs))
        return served(self).dispatcher.run(grid, args, kwargs)

    ACTIVE.triton_run, jit_function.run = jit_function.run, run
