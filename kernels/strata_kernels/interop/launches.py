"""The one owner of `run` and `[grid]` of JITFunction and Autotuner, through which every Triton launch passes."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.format.signature import MISSING, triton_kind
from strata_kernels.interop.patches import Patches

Run = Callable[..., Any]  # called as those two are: with the kernel, its arguments, `grid` and `warmup`


def unwrap(kernel: Any) -> Any:
    """The jitted function under its autotuners and heuristics."""
    while triton_kind(kernel) == "KernelInterface" and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def rest_of(kernel: Any) -> str | None:
    """The name of a kernel's `*args`."""
    kinds = {param.kind: name for name, param in kernel.signature.parameters.items()}
    return kinds.get(inspect.Parameter.VAR_POSITIONAL)


def run_config(tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What an autotuner does once it has chosen."""
    settings = config.all_kwargs()
    if config.pre_hook:
        config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | settings)
    return tuner.fn.run(*args, **kwargs, **settings)


class _Diversion(threading.local):
    sink: Run | None = None


_diversion = _Diversion()
_diverting: list[None] = []  # an item for each block of `diverted` in any thread
_first_runs: dict[type, Run] = {}


@contextlib.contextmanager
def diverted(sink: Run) -> Iterator[None]:
    """Within the block, this thread's launches go to `sink`, after their autotuners and heuristics."""
    before, _diversion.sink = _diversion.sink, sink
    _diverting.append(None)
    try:
        yield
    finally:
        _diverting.pop()
        _diversion.sink = before


def own_run() -> Any:
    """JITFunction.run as it was before any interceptor."""
    jit_function = sys.modules["triton"].JITFunction
    return _first_runs.get(jit_function) or jit_function.run


class Interceptor:
    """Takes every launch once it is installed. This one drops them; a subclass does something better."""

    # What was in place before, which is Triton's own unless something else had patched it.
    triton_launch: Run
    triton_autotune: Run
    _runs: tuple[Run, ...]

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return None

    def offer_shortcut(self, kernel: Any, dispatcher: Any, watched: list[Any], conditions: list[Any]) -> None:
        """Lets `kernel[grid](...)` go straight to the dispatcher, while it would have reached this interceptor anyway.

        Both lists must hold too. They are as `_launcher.unchanged` takes them, and may only grow.
        """
        layers = list({id(layer): layer for layer in (kernel, unwrap(kernel))}.values())
        if all(type(layer).run in self._runs and "run" not in vars(layer) for layer in layers):
            conditions += [(_diverting, "", 0), (layers[-1].pre_run_hooks, "", 0)]
            conditions += [(vars(layers[-1]), "pre_run_hooks", layers[-1].pre_run_hooks)]
            conditions += [(type(layer), "run", type(layer).run) for layer in layers]
            conditions += [(vars(layer), "run", MISSING) for layer in layers]
            dispatcher.guard(
                watched, conditions, sys.modules["triton"].runtime.KernelInterface.__getitem__.__get__(kernel)
            )
            kernel._strata_shortcut = dispatcher, kernel

    def install(self) -> Patches:
        patches = Patches()
        patches.apply_to("triton", lambda triton: self._patch(triton, patches))
        return patches

    def _patch(self, triton: Any, patches: Patches) -> None:
        launch, autotune = self.launch, self.autotune
        triton_launch = self.triton_launch = triton.JITFunction.run
        triton_autotune = self.triton_autotune = triton.runtime.Autotuner.run

        # A patch that was made on top of ours still calls these after they are undone.
        def run_kernel(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if sink := triton_launch if patches.undone else _diversion.sink:
                return sink(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            return launch(kernel, grid, warmup, args, kwargs)

        def run_autotuner(tuner: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if patches.undone:
                return triton_autotune(tuner, *args, grid=grid, warmup=warmup, **kwargs)
            return autotune(tuner, grid, warmup, args, kwargs)

        def subscript(kernel: Any, grid: Any) -> Any:
            shortcut = kernel._strata_shortcut
            if shortcut[1] is kernel:  # and not a copy of it
                return shortcut[0][grid]
            return interface.__getitem__(kernel, grid)

        interface, self._runs = triton.runtime.KernelInterface, (run_kernel, run_autotuner)
        for kind in (triton.JITFunction, triton.runtime.Autotuner):
            patches.set(kind, "_strata_shortcut", (None, None))
            patches.set(kind, "__getitem__", subscript)
        _first_runs.setdefault(triton.JITFunction, triton_launch)
        patches.set(triton.JITFunction, "run", run_kernel)
        patches.set(triton.runtime.Autotuner, "run", run_autotuner)
