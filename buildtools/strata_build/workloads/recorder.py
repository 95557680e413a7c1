"""The recorder, inside each process of a workload."""

import functools
import os
import traceback
from collections.abc import Callable
from typing import Any

from strata_kernels.format.signature import NotAValueError, canonical, reference_to, triton_kind
from strata_kernels.interop.capture import (
    append_launch,
    bind,
    describe_autotuned,
    describe_launch,
    look_at_config,
    pruned_configs,
    run_config,
)
from strata_kernels.interop.cpu_as_cuda import pretend_cuda
from strata_kernels.interop.device_queries import answer_as, truthfully
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.launches import Interceptor, diverted, unwrap
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.launching.overrides import follow_grid

LAUNCHES, REFUSALS, READ_SM_COUNT = "launches.jsonl", "refusals.txt", "read-sm-count"


def install(folder: str, card: list[Any], on_gpu: bool) -> None:
    recorder = _Recorder(folder, Device(*card), on_gpu)
    if not on_gpu:
        when_imported("torch", pretend_cuda)
    answer_as(recorder.card, functools.cache(lambda: recorder.note(READ_SM_COUNT, "")))
    recorder.install()


def _describe_call(kernel: Any, grid: Any, bound: dict[str, Any]) -> dict[str, Any]:
    """Where a launch comes from, and the constants that its grid follows."""
    site = ""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        is_own_autotuner = triton_kind(frame.f_locals.get("self"))
        if module.partition(".")[0] not in ("triton", "strata_kernels", "strata_build") and not is_own_autotuner:
            folders = (frame.f_globals.get("__package__") or "").split(".")
            site = "/".join(filter(None, [*folders, f"{os.path.basename(frame.f_code.co_filename)}:{line}"]))
            break
    read = follow_grid(grid, bound)[1]
    return {"site": site, "grid": [param.name for param in kernel.params if param.is_constexpr and param.name in read]}


class _Recorder(Interceptor):
    def __init__(self, folder: str, card: Device, on_gpu: bool) -> None:
        self.folder, self.card, self.on_gpu = folder, card, on_gpu
        self.seen: set[str] = set()

    def note(self, file: str, text: str) -> None:
        with open(os.path.join(self.folder, file), "ab", buffering=0) as notes:
            notes.write(f"{text}\n".encode())

    def record(self, kernel: Any, describe: Callable[[], dict[str, Any]]) -> None:
        """Written at once, so that a process that crashes or is killed loses nothing."""
        try:
            launch = describe()
        except NotAValueError as error:
            if self._is_new(refusal := f"{reference_to(kernel)} cannot be recorded: {error}."):
                self.note(REFUSALS, refusal)
            return
        if self._is_new(canonical(launch)):
            append_launch(os.path.join(self.folder, LAUNCHES), launch, f"sm{self.card.number}")

    def _is_new(self, text: str) -> bool:
        count = len(self.seen)
        self.seen.add(text)
        return len(self.seen) > count

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = bind(kernel, args, kwargs)
        self.record(kernel, lambda: describe_launch(kernel, bound) | _describe_call(kernel, grid, bound))
        return self._run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs, grid=grid, warmup=warmup)
        first = pruned_configs(tuner, args, kwargs)[0]
        call = look_at_config(tuner, first, args, kwargs, lambda kernel, bound: _describe_call(kernel, grid, bound))
        self.record(unwrap(tuner), lambda: describe_autotuned(tuner, args, kwargs) | call)
        with diverted(self._run):
            if self.on_gpu:
                with truthfully():
                    return self.triton_autotune(tuner, *args, **kwargs)
            tuner.best_config = first
            return run_config(tuner, first, args, kwargs)

    def _run(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with truthfully():
            return self.triton_launch(kernel, *args, **kwargs) if self.on_gpu else None
