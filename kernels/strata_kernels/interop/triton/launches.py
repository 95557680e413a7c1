"""The one owner of `run` and `[grid]` of JITFunction and Autotuner, through which every Triton launch passes."""

import collections
import contextlib
import copy
import functools
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.format.entries import APART, OPTIONS
from strata_kernels.format.signature import MISSING, Arguments, triton_kind
from strata_kernels.interop.patches import Patches, release_of
from strata_matrix import Version

Run = Callable[..., Any]  # called as those two are: with the kernel, its arguments, `grid` and `warmup`
_FIRST_WITH_STAR_ARGS = Version(3, 8)


def unwrap(kernel: Any) -> Any:
    """The jitted function under its autotuners and heuristics."""
    while triton_kind(kernel) == "KernelInterface" and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def rest_of(kernel: Any) -> str | None:
    """The name of a kernel's `*args`."""
    kinds = {param.kind: name for name, param in kernel.signature.parameters.items()}
    return kinds.get(inspect.Parameter.VAR_POSITIONAL)


def packs_rest(kernel: Any) -> str | None:
    """That name, if Triton binds `*args` as one tuple. Earlier releases take it as a plain parameter."""
    rest = rest_of(kernel)
    return rest if rest and release_of(sys.modules["triton"]) >= _FIRST_WITH_STAR_ARGS else None


def packed(kernel: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """One value for each parameter."""
    if not (rest := packs_rest(kernel)) or len(args) < (index := kernel.arg_names.index(rest)):
        return args
    return *args[:index], args[index:]


def options_apart(kernel: Any, kwargs: Arguments) -> Arguments:
    """A parameter with an option's name sets that option only if it is passed by keyword. None is the default."""
    return {
        APART + param.name: kwargs.get(param.name)
        for param in kernel.params
        if param.name in OPTIONS and not (param.is_constexpr and param.name in kwargs)
    }


def bind(kernel: Any, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    defaults = {param.name: param.default for param in kernel.params if param.has_default}
    given = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
    return (
        defaults
        | dict(zip(kernel.arg_names, packed(kernel, args), strict=False))
        | given
        | options_apart(kernel, given)
    )


def run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """What an autotuner does once it has chosen."""
    values = config.all_kwargs()
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | values)
    return tuner.fn.run(*args, **kwargs, **values)


class Delegate:
    """What a dispatcher resolves a launch to, if something else is to bind its arguments."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self.run = run  # as JITFunction.run, without the kernel

    def __call__(self, grid: Any, bound: Arguments) -> Any:
        return self.run(grid=grid, warmup=False, **bound)


class _Diversion(threading.local):
    sink: Run | None = None
    only: Any = None


_diversion = _Diversion()
_diverting: list[None] = []  # an item for each block of `diverted` in any thread
_first_runs: dict[type, Run] = {}


@contextlib.contextmanager
def diverted(sink: Run, only: Any = None) -> Iterator[None]:
    """Within the block, this thread's launches go to `sink`, after their autotuners and heuristics.

    With `only`, those of other kernels, which a hook may make, go on as before.
    """
    before = _diversion.sink, _diversion.only
    _diversion.sink = sink
    _diversion.only = only
    _diverting.append(None)
    try:
        yield
    finally:
        _diverting.pop()
        _diversion.sink, _diversion.only = before


def own_run() -> Any:
    """JITFunction.run as it was before any interceptor."""
    jit_function = sys.modules["triton"].JITFunction
    return _first_runs.get(jit_function) or jit_function.run


def is_launch_path_replaced() -> bool:
    """Whether something patched JITFunction.run before we did. It would take a launch on stand-ins for a real one."""
    return bool(getattr(own_run(), "__globals__", {}).get("__name__") != "triton.runtime.jit")


def own_copy(kernel: Any) -> Any:
    """A jitted function that has compiled nothing yet, and has not asked which GPU it is for."""

    def create_binder() -> tuple[Any, ...]:
        *caches, backend, binder = twin.create_binder()
        lenient = copy.copy(backend)
        lenient.parse_options = functools.partial(parse_options, backend)
        return *caches, lenient, binder

    twin = copy.copy(kernel)
    twin.device_caches = collections.defaultdict(create_binder)
    return twin


def parse_options(backend: Any, given: Arguments) -> Any:
    """Triton refuses clusters for an arch that lacks them, where the compiler driver does without."""
    parsed = backend.parse_options(given | {"num_ctas": 1})
    vars(parsed).update(num_ctas=given.get("num_ctas") or 1)
    return parsed


def _watch_method(kind: type, name: str) -> Iterator[tuple[Any, str, Any]]:
    for base in kind.__mro__:
        (scope,) = gc.get_referents(vars(base))  # the dict behind the read-only view, which is quicker to watch
        yield scope, name, scope.get(name, MISSING)
        if name in scope:
            return


def _open_shortcuts(triton: Any, patches: Patches) -> None:
    from strata_kernels import _launcher  # a build has none

    interface = triton.runtime.KernelInterface
    subscript = _launcher.shortcut_method(lambda kernel, grid: interface.__getitem__(kernel, grid))
    for kind in (triton.JITFunction, triton.runtime.Autotuner):
        patches.set(kind, "_strata_shortcut", (None, None))
        patches.set(kind, "__getitem__", subscript)


class Interceptor:
    """Takes every launch once it is installed. This one drops them; a subclass does something better."""

    # What was in place before, which is Triton's own unless something else had patched it.
    triton_launch: Run
    triton_autotune: Run
    _runs: tuple[Run, ...]
    offers_shortcuts = False

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        return None

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        return None

    def offer_shortcut(self, kernel: Any, dispatcher: Any, watched: list[Any], conditions: list[Any]) -> None:
        """Lets `kernel[grid](...)` go straight to the dispatcher, while it would have reached this interceptor anyway.

        Both lists must hold too. They are as `_launcher.unchanged` takes them, and may only grow.
        """
        interface = sys.modules["triton"].runtime.KernelInterface
        jitted = unwrap(kernel)
        layers = [kernel] if kernel is jitted else [kernel, jitted]
        is_plain = getattr(interface.__getitem__, "__globals__", {}).get("__name__") == interface.__module__
        if is_plain and all(type(layer).run in self._runs and "run" not in vars(layer) for layer in layers):
            conditions += [(_diverting, "", 0), (jitted.pre_run_hooks, "", 0)]
            conditions += [(vars(jitted), "pre_run_hooks", jitted.pre_run_hooks)]
            conditions += _watch_method(interface, "__getitem__")
            for layer in layers:
                conditions += [(vars(layer), "run", MISSING), *_watch_method(type(layer), "run")]
            dispatcher.guard(watched, conditions, lambda grid: interface.__getitem__(kernel, grid))
            kernel._strata_shortcut = dispatcher, kernel

    def install(self) -> Patches:
        patches = Patches()
        patches.apply_to("triton", lambda triton: self._patch(triton, patches))
        return patches

    def _patch(self, triton: Any, patches: Patches) -> None:
        launch = self.launch
        autotune = self.autotune
        triton_launch = self.triton_launch = triton.JITFunction.run
        triton_autotune = self.triton_autotune = triton.runtime.Autotuner.run

        # A patch that was made on top of ours still calls these after they are undone.
        def run_kernel(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if patches.undone:
                return triton_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            if (sink := _diversion.sink) and _diversion.only in (None, kernel):
                return sink(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return launch(kernel, grid, warmup, args, kwargs)

        def run_autotuner(tuner: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if patches.undone:
                return triton_autotune(tuner, *args, grid=grid, warmup=warmup, **kwargs)
            return autotune(tuner, grid, warmup, args, kwargs)

        self._runs = run_kernel, run_autotuner
        if self.offers_shortcuts:
            _open_shortcuts(triton, patches)
        _first_runs.setdefault(triton.JITFunction, triton_launch)
        patches.set(triton.JITFunction, "run", run_kernel)
        patches.set(triton.runtime.Autotuner, "run", run_autotuner)
