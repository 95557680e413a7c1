"""Finds the variant that serves a launch of one jitted function."""

from collections.abc import Callable
from typing import Any

from strata_kernels import _launcher
from strata_kernels.activation.misses import Misses
from strata_kernels.errors import CacheError, MissError, StrataError
from strata_kernels.format.entries import OPTIONS, KernelEntry, Variant
from strata_kernels.format.signature import MISSING, function_reference
from strata_kernels.interop.capture import bind, describe_launch, passed_functions
from strata_kernels.interop.device_queries import truthfully
from strata_kernels.interop.launches import Interceptor
from strata_kernels.interop.source import Export, export
from strata_kernels.runtime import driver
from strata_kernels.runtime.cache import Cache
from strata_kernels.runtime.loading import Launcher, check_devices, make_launcher
from strata_kernels.runtime.matching import Call, choose_variant, matching_variants
from strata_kernels.runtime.selection import Selection

Found = tuple[Cache, Selection, Variant]


class Active:
    """What one call of `activate` leaves in force."""

    def __init__(self, caches: tuple[Cache, ...], misses: Misses, interceptor: Interceptor) -> None:
        self.caches, self.misses, self.interceptor = caches, misses, interceptor


def make_dispatcher(kernel: Any, by_value: list[str], resolve: Callable[[dict[str, Any], int], Any]) -> Any:
    from triton.backends.nvidia.compiler import CUDAOptions

    params = {param.name: param for param in kernel.params}
    names = tuple(dict.fromkeys([*params, *OPTIONS, *CUDAOptions.__dataclass_fields__, *by_value]))
    constant = tuple(name not in params or params[name].is_constexpr or name in by_value for name in names)
    defaults = tuple(params[name].default if name in params and params[name].has_default else MISSING for name in names)
    return _launcher.Dispatcher(kernel.__name__, names, constant, defaults, len(params), resolve)


class ServedKernel:
    """One jitted function. Its source is hashed at its first launch, and its globals are watched from then on."""

    def __init__(self, kernel: Any, active: Active) -> None:
        self.kernel, self.active, self.source = kernel, active, kernel.src
        self.watched: list[tuple[Any, str, Any]] = []
        self._exports: dict[tuple[int, ...], Export] = {}
        self.dispatcher = make_dispatcher(kernel, [], self._resolve)

    def find(self, bound: dict[str, Any], device: int, *, explain: bool = True) -> Found:
        """Raises MissError or CacheError. Finding the nearest variant reads them all, so it can be left out."""
        reference = function_reference(self.kernel)
        errors: list[StrataError] = []
        for cache in self.active.caches:
            try:
                selection = cache.selection(device)
                entries = selection.manifest.kernels_of(reference)
            except CacheError as error:
                errors.append(error)
                continue
            for entry in entries:
                try:
                    return cache, selection, self._variant(cache, selection, entry, bound, explain)
                except MissError as error:
                    errors.insert(0, error)
        projects = " or ".join(cache.installed.project for cache in self.active.caches)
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

    def run_slowly(self, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A warm-up, whose arguments may be no real tensors, or a launch with hooks. On a miss Triton calls those."""
        if warmup:
            launcher = self._launcher(bind(self.kernel, args, kwargs), driver.device_ordinal())
        else:
            launcher = self.dispatcher.look_up(args, kwargs)
        if launcher == self._compile:
            return self._through_triton(*args, grid=grid, warmup=warmup, **kwargs)
        for hook in self.kernel.pre_run_hooks:
            hook(*args, **kwargs)
        return None if warmup else self.dispatcher.run(grid, args, kwargs)

    def _resolve(self, bound: dict[str, Any], device: int) -> Launcher:
        check_devices(self.kernel.__name__, bound)
        return self._launcher(bound, device)

    def _launcher(self, bound: dict[str, Any], device: int) -> Launcher:
        try:
            return make_launcher(*self.find(bound, device)[1:])
        except (MissError, CacheError) as error:
            self.active.misses.handle(error, lambda: describe_launch(self.kernel, bound), device)
        return self._compile

    def _compile(self, grid: Any, bound: dict[str, Any]) -> Any:
        return self._through_triton(grid=grid, warmup=False, **bound)

    def _through_triton(self, /, *args: Any, **kwargs: Any) -> Any:
        with truthfully():
            return self.active.interceptor.triton_launch(self.kernel, *args, **kwargs)
