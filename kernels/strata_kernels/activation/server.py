"""Takes Triton's launches while any project is active, and hands each to the served form of its kernel."""

import os
from typing import Any

from strata_kernels._launcher import unchanged
from strata_kernels.activation.serving import Active, ServedKernel
from strata_kernels.errors import StrataError
from strata_kernels.format.signature import triton_kind
from strata_kernels.interop.device_queries import answer_as, truthfully
from strata_kernels.interop.launches import Interceptor, run_config, unwrap
from strata_kernels.runtime.cache import Cache, replayed_arch
from strata_kernels.runtime.driver import Device


class Server(Interceptor):
    def __init__(self) -> None:
        self._active = Active((), "warn", None, self)
        card = _replayed_card()
        self._patches = [self.install()]
        try:
            self._patches.append(answer_as(card))
        except StrataError:
            self.stop()
            raise

    def add(self, cache: Cache, on_miss: str, recording: str | None) -> None:
        others = (each for each in self._active.caches if each.installed.project != cache.installed.project)
        self._active = Active((*others, cache), on_miss, recording, self)

    def stop(self) -> None:
        for patches in reversed(self._patches):
            patches.undo()

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        served = kernel.__dict__.get("_strata")
        if not (served and served.active is self._active and unchanged(served.watched)):  # spares each launch a call
            served = self._served(kernel)
        if warmup or kernel.pre_run_hooks or (served.is_unusual and not served.binds_simply(kwargs)):
            return served.run_slowly(grid, warmup, args, kwargs)
        return served.dispatcher.run(grid, args, kwargs)

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if warmup or len(tuner.configs) == 1:
            tuner.best_config = tuner.configs[0]
            return run_config(tuner, tuner.best_config, args, dict(kwargs, grid=grid, warmup=warmup))
        known = tuner.__dict__.get("_strata")
        if not (known and known.served.active is self._active and unchanged(known.served.watched)):
            if triton_kind(unwrap(tuner)) != "JITFunction":  # TRITON_INTERPRET is set, and nothing is compiled
                with truthfully():
                    return self.triton_autotune(tuner, *args, grid=grid, warmup=warmup, **kwargs)
            from strata_kernels.activation.autotuning import ServedAutotuner

            known = tuner._strata = ServedAutotuner(tuner, self._served(unwrap(tuner)))
        return known.run(grid, args, kwargs)

    def _served(self, kernel: Any) -> ServedKernel:
        """What was resolved for a kernel holds until its source, its globals or the active caches change."""
        known: ServedKernel | None = kernel.__dict__.get("_strata")
        if known and known.active is self._active and unchanged(known.watched):
            return known
        kernel._strata = fresh = ServedKernel(kernel, self._active)
        return fresh


def _replayed_card() -> Device | None:
    sm_count = os.environ.get("STRATA_KERNELS_SM_COUNT") or "0"
    if not sm_count.isdecimal():
        raise StrataError(f"STRATA_KERNELS_SM_COUNT is {sm_count!r}. Give a whole number, or unset it.")
    arch = replayed_arch()
    return Device.typical(arch, int(sm_count)) if arch else None
