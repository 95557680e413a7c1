"""Serves one jitted function's launches that no wheel holds: by a live compile, or else through Triton's own JIT."""

import sys
from collections.abc import Callable
from typing import Any

from strata_kernels.activation.active import Active, autotuners_miss
from strata_kernels.activation.proof import Prover
from strata_kernels.errors import log_detail
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.compiles import plain_triton
from strata_kernels.interop.triton.handles import Handle
from strata_kernels.interop.triton.launches import Delegate, own_copy
from strata_kernels.live.entries import Refusal
from strata_kernels.live.notes import keep_note
from strata_kernels.live.wanted import LeftToTritonError, NeedsJitError, wanted_for_launch


class LiveKernel:
    def __init__(self, kernel: Any, active: Active, prover: Prover) -> None:
        self._kernel = kernel
        self._active = active
        self._prover = prover
        self._twin: Any = None
        self.plainly = Delegate(self._run_plainly)
        self._through_jit = Delegate(self._run_through_jit)

    def target_for(self, bound: Arguments, device: int, without: str, *, warmup: bool) -> Any:
        """A handle or a delegate. Raises Triton's own errors, or UnsupportedError."""
        kernel = self._kernel
        live = self._active.live()
        try:
            live.arch_on(device)
            wanted = wanted_for_launch(kernel, bound, device)
            if _is_jit_watched():
                return self._through_jit
            outcome = live.outcome(wanted, without)
        except NeedsJitError as error:
            log_detail(__name__, "Triton's JIT binds the arguments of %s, since %s", kernel.__name__, error)
            return self._through_jit
        except LeftToTritonError as error:
            log_detail(__name__, "Triton compiles %s by itself, since %s", kernel.__name__, error)
            return self.plainly
        self._prover.watch(f"{wanted.identity.hash}{wanted.unproved}", wanted.passed, wanted.watched())
        if isinstance(outcome, Refusal):
            from strata_kernels.live.direct import too_large
            from strata_kernels.live.refusals import error_for

            if warmup:
                return too_large(live, wanted, outcome)
            raise error_for(live, wanted, without, outcome)
        if not autotuners_miss.is_set:
            keep_note(live, wanted, _describing(kernel, bound))
        selection, launcher = live.load(outcome, device, kernel)
        return Handle(kernel, selection, outcome.variant, launcher)

    def _run_plainly(self, /, *args: Any, **kwargs: Any) -> Any:
        with plain_triton():
            return self._active.interceptor.triton_launch(self._kernel, *args, **kwargs)

    def _run_through_jit(self, /, *args: Any, **kwargs: Any) -> Any:
        """Its calls of `triton.compile` are live compiles too. The kernel's own caches hold plain Triton's code."""
        self._twin = self._twin or own_copy(self._kernel)
        return self._active.interceptor.triton_launch(self._twin, *args, **kwargs)


def _is_jit_watched() -> bool:
    """By hooks that only Triton's own JIT calls, or by a block that expects it to compile in the background."""
    hooks = sys.modules["triton.knobs"].runtime
    background = sys.modules["triton.runtime._async_compile"].active_mode.get()
    return bool(hooks.jit_cache_hook or hooks.jit_post_compile_hook or background)


def _describing(kernel: Any, bound: Arguments) -> Callable[[], Any]:
    def describe() -> Any:
        from strata_kernels.interop.triton.capture import describe_launch

        return describe_launch(kernel, bound), None

    return describe
