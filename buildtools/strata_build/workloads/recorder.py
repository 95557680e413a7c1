"""The recorder, inside each process of a workload."""

import functools
import os
from collections.abc import Callable
from typing import Any

from strata_kernels.format.signature import NotAValueError, canonical, reference_to
from strata_kernels.interop.capture import (
    append_launch,
    bind,
    describe_autotuned,
    describe_launch,
    pruned_configs,
    run_config,
)
from strata_kernels.interop.cpu_as_cuda import pretend_cuda
from strata_kernels.interop.device_queries import answer_as, truthfully
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.launches import Interceptor, diverted, unwrap
from strata_kernels.runtime.driver import Device

LAUNCHES, REFUSALS, READ_SM_COUNT = "launches.jsonl", "refusals.txt", "read-sm-count"


def install(folder: str, card: list[Any], on_gpu: bool) -> None:
    recorder = _Recorder(folder, Device(*card), on_gpu)
    if not on_gpu:
        when_imported("torch", pretend_cuda)
    answer_as(recorder.card, functools.cache(lambda: recorder.note(READ_SM_COUNT, "")))
    recorder.install()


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
        self.record(kernel, lambda: describe_launch(kernel, bind(kernel, args, kwargs)))
        return self._run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs, grid=grid, warmup=warmup)
        self.record(unwrap(tuner), lambda: describe_autotuned(tuner, args, kwargs))
        with diverted(self._run):
            if self.on_gpu:
                with truthfully():
                    return self.triton_autotune(tuner, *args, **kwargs)
            tuner.best_config = pruned_configs(tuner, args, kwargs)[0]
            return run_config(tuner, tuner.best_config, args, kwargs)

    def _run(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with truthfully():
            return self.triton_launch(kernel, *args, **kwargs) if self.on_gpu else None
