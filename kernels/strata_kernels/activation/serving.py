"""Finds the variant that serves a launch of one jitted function."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from strata_kernels import _launcher
from strata_kernels.activation.active import Active, autotuners_miss
from strata_kernels.activation.proof import Prover, edited
from strata_kernels.errors import CacheError, HostTensorError, LaunchError, MissError, StrataError, UnsupportedError
from strata_kernels.format.entries import APART, OPTIONS, KernelEntry, Variant
from strata_kernels.format.signature import BY_PATH, MISSING, Arguments, Signature, reference_to
from strata_kernels.interop.triton.launches import Delegate, bind, options_apart, packed, packs_rest, rest_of
from strata_kernels.interop.triton.settings import current_settings, is_debugged, split_settings
from strata_kernels.runtime import driver
from strata_kernels.runtime.cache import Cache
from strata_kernels.runtime.loading import check_devices, make_launcher
from strata_kernels.runtime.matching import Call, choose_variant, generality, matching_variants
from strata_kernels.runtime.selection import Selection

if TYPE_CHECKING:
    from strata_kernels.activation.live_kernels import LiveKernel
    from strata_kernels.format.recording import Line
    from strata_kernels.interop.triton.handles import Handle

Found = tuple[Cache, Selection, Variant]
_PASSED, _CONSTANT, _KEYED = range(3)  # a parameter's role in the dispatcher


class RepeatedMiss:
    """Raises a miss again at each such launch, without working out its explanation again."""

    def __init__(self, error: StrataError) -> None:
        self._error = copy.copy(error)  # with no traceback, whose frames would keep the launch's tensors

    def __call__(self, *launch: Any) -> None:
        raise copy.copy(self._error)


def make_dispatcher(kernel: Any, by_value: list[str], resolve: Callable[[Arguments, int], Any]) -> Any:
    """Each value of a parameter in `by_value` is resolved by itself."""
    from triton.backends.nvidia.compiler import CUDAOptions

    params = {param.name: param for param in kernel.params}
    apart = [APART + name for name in params if name in OPTIONS]
    names = tuple(dict.fromkeys([*params, *OPTIONS, *apart, *CUDAOptions.__dataclass_fields__, *by_value]))
    passed = {name: _KEYED if name in by_value else _PASSED for name in params if not params[name].is_constexpr}
    roles = tuple(passed.get(name, _CONSTANT) for name in names)
    defaults = tuple(params[name].default if name in params and params[name].has_default else MISSING for name in names)
    return _launcher.Dispatcher(kernel.__name__, names, roles, defaults, len(params), resolve)


class ServedKernel:
    """One jitted function. Its source is hashed at its first launch, and its globals are watched from then on."""

    def __init__(self, kernel: Any, active: Active) -> None:
        from strata_kernels.interop.triton.handles import Handle, watch_launch_hooks  # it imports Triton

        self.kernel = kernel
        self.active = active
        self._handle = Handle
        self._prover = Prover(kernel)
        self.watched = self._prover.watched
        self.watched += [(active.ended, "", 0), *watch_launch_hooks()]
        self.has_rest = bool(rest_of(kernel))
        self._named_as_options = [param for param in kernel.params if param.name in OPTIONS]
        self.is_unusual = self.has_rest or bool(self._named_as_options)
        self.dispatcher = make_dispatcher(kernel, [], self._resolve)
        self._without = ""
        self._switched = {"": self}

    def switched(self, without: str) -> "ServedKernel":
        """For an autotuner whose card was faster without an optional lowering. Its other keys may want that one."""
        if without not in self._switched:
            other = copy.copy(self)
            other._without = without
            other.dispatcher = make_dispatcher(self.kernel, [], other._resolve)
            self._switched.setdefault(without, other)
        return self._switched[without]

    def launch(self, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if warmup or self.kernel.pre_run_hooks or (self.is_unusual and not self._binds_simply(kwargs)):
            return self._run_slowly(grid, warmup, args, kwargs)
        return self.dispatcher.run(grid, args, kwargs)

    def holds_for(self, kernel: Any) -> bool:
        """What was resolved holds until the kernel's source, its globals or the active caches change."""
        return self.kernel is kernel and _launcher.unchanged(self.watched)

    def _binds_simply(self, kwargs: Arguments) -> bool:
        """For an unusual kernel: whether the dispatcher can take this call as it is."""
        for param in self._named_as_options:
            if not (param.name in kwargs and param.is_constexpr):
                return False
        return not self.has_rest

    def find(
        self, bound: Arguments, device: int, *, explain: bool = True, signature: Signature | None = None
    ) -> Iterator[Found]:
        """The best variant, and then the best of each that differs from it in an optional lowering.

        Raises MissError or CacheError if there is none. Finding the nearest variant reads them all, so it can be left
        out. With a `signature`, only a variant of just those types and hints will do.
        """
        reference = reference_to(self.kernel)
        # Its module may have been loaded by path in only one of the recorded run and this one.
        names = reference, *(f"{module}:{reference.partition(':')[2]}" for module in (BY_PATH, self.kernel.__module__))
        errors: list[StrataError] = []
        unproved: list[str] = []  # why variants that match cannot serve, which says more than that others don't match
        for cache in self.active.caches:
            try:
                selection = cache.selection(device)
                entries = next(filter(None, map(selection.manifest.kernels_of, names)), [])
            except CacheError as error:
                errors.append(error)
                continue
            for entry in entries:
                try:
                    for variant in self._variants(cache, selection, entry, bound, explain, signature, unproved):
                        yield cache, selection, variant
                    return
                except MissError as error:
                    errors.insert(0, error)
        if unproved:
            raise MissError(unproved[0])
        projects = " or ".join(cache.installed.project for cache in self.active.caches) or "any installed wheel"
        raise errors[0] if errors else MissError(f"{reference} is not in {projects}. Record it, and build again.")

    def _variants(
        self,
        cache: Cache,
        selection: Selection,
        entry: KernelEntry,
        bound: Arguments,
        explain: bool,
        signature: Signature | None,
        unproved: list[str],
    ) -> Iterator[Variant]:
        manifest = selection.manifest
        if entry.left_out:
            raise UnsupportedError(f"{entry.name} is not built for {manifest.cell.arch}: {entry.left_out}")
        params = self.kernel.params
        constexprs = [param.name for param in params if param.is_constexpr]
        if (entry.parameters, entry.constexprs) != (self.kernel.arg_names, constexprs):
            raise MissError(edited(entry.name, f"{manifest.project} {manifest.version}"))
        options, settings = split_settings(self.kernel, bound, current_settings())
        if manifest.format == 1 and is_debugged(self.kernel):
            options = options._replace(debug=bool(bound.get("debug")))  # the decorator's is in that format's identity
        # Triton's own types and defaults hold here, not those that a project declares.
        untyped = [param.name for param in params if not getattr(param, "annotation_type", "") and not signature]
        given = {name: value for name, value in bound.items() if name[0] != APART}
        given |= {name: value for name, value in options._asdict().items() if name not in entry.parameters}
        call = Call(entry._replace(untyped=untyped), given)
        if absent := [name for name in constexprs if name not in bound]:
            raise MissError(f"{entry.name} needs a value for {', '.join(absent)}.")
        matching = [each for each in matching_variants(manifest, call) if signature in (None, each.signature)]
        if not matching and not explain:
            raise MissError(f"{entry.name} has no such variant.")
        reasons = []
        served: set[str] = set()
        for variant in sorted(matching, key=lambda each: (generality(each), each.without != self._without)):
            if variant.without in served or cache.why_not(selection, variant):
                continue
            if reason := self._prover.why_not(selection, variant, call, options, settings):
                reasons.append(reason)
            else:
                served.add(variant.without)
                yield variant
        if served:
            return
        if reasons:
            unproved += reasons
            raise MissError(reasons[0])
        # None can run, and this says why.
        yield choose_variant(manifest, call, lambda variant: cache.why_not(selection, variant), matching)

    def _run_slowly(self, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """For a warm-up, whose arguments may be no real tensors, for hooks, and for unusual kernels.

        On a miss, Triton gets the arguments as they were given, and runs the hooks itself.
        """
        if self.has_rest and len(args) > len(self.kernel.params) and not packs_rest(self.kernel):
            return self._live.plainly.run(*args, grid=grid, warmup=warmup, **kwargs)  # for its own error
        arguments = (
            packed(self.kernel, args) if self.has_rest else args,
            kwargs | options_apart(self.kernel, kwargs),
        )
        if warmup:
            target = self._look_for(bind(self.kernel, args, kwargs), driver.device_ordinal(), warmup=True)
        else:
            target = self.dispatcher.look_up(*arguments)
        if type(target) is Delegate:
            return target.run(*args, grid=grid, warmup=warmup, **kwargs)
        for hook in self.kernel.pre_run_hooks:
            hook(*args, **kwargs)
        if isinstance(target, RepeatedMiss):
            target()
        return target if warmup else self.dispatcher.run(grid, *arguments)

    def handle(self, cache: Cache, selection: Selection, variant: Variant) -> "Handle":
        """Loads the image."""
        launcher = make_launcher(selection, variant)
        if cache.observer:
            launcher = cache.observer.served(selection, variant, launcher, self.kernel)
        return self._handle(self.kernel, selection, variant, launcher)

    @functools.cached_property
    def _live(self) -> "LiveKernel":
        from strata_kernels.activation.live_kernels import LiveKernel

        return LiveKernel(self.kernel, self.active, self._prover)

    def takes_devices_of(self, bound: Arguments) -> bool:
        """False for what Triton may take, such as tensors on two GPUs, where it is allowed to. Raises LaunchError."""
        try:
            check_devices(self.kernel.__name__, bound)
        except LaunchError as error:
            if (
                isinstance(error, HostTensorError)
                or not self.active.may_compile
                or self.active.is_strict_about(self.kernel)
            ):
                raise
            return False
        return True

    def _resolve(self, bound: Arguments, device: int) -> Any:
        if not self.takes_devices_of(bound):
            return self._live.plainly
        found = self._look_for(bound, device, warmup=False)
        return found.as_target() if type(found) is self._handle else found

    def _look_for(self, bound: Arguments, device: int, *, warmup: bool) -> Any:
        """A handle, or what to call in its place."""

        def describe() -> "Line":
            from strata_kernels.interop.triton.capture import describe_launch

            return describe_launch(self.kernel, bound)

        is_handled = autotuners_miss.is_set
        try:
            return self.handle(*next(self.find(bound, device, explain=not is_handled)))
        except (MissError, CacheError) as error:
            is_strict = self.active.is_strict_about(self.kernel)
            if not (is_handled or self.active.miss(error, describe, device, is_strict=is_strict)):
                return RepeatedMiss(error)
        try:
            return self._live.target_for(bound, device, self._without, warmup=warmup)
        except UnsupportedError as error:
            return RepeatedMiss(error)
