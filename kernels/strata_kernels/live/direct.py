"""Answers `triton.compile`, whose callers state a kernel's types and launch its handle themselves."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from triton.compiler import CompiledKernel

from strata_kernels.errors import DriverError, log_detail
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.compiles import plain_triton
from strata_kernels.interop.triton.handles import Handle
from strata_kernels.live.entries import LiveImage, Refusal
from strata_kernels.live.images import Live
from strata_kernels.live.wanted import LeftToTritonError, Wanted, wanted_for_source
from strata_kernels.runtime import driver

_FOLLOWING_THE_ARCH = ("arch", "supported_fp8_dtypes", "deprecated_fp8_dot_operand_dtypes")


def compile_source(live: Live, source: Any, target: Any, options: Arguments) -> Any:
    """A handle, or None for a job that is Triton's as it stands, such as one for another machine's GPU."""
    triton = sys.modules["triton"]
    try:
        device = driver.device_ordinal()
        own = triton.backends.compiler.GPUTarget("cuda", live.arch_on(device).number, 32)
    except (DriverError, LeftToTritonError):
        return None
    if target not in (None, own):
        return None
    try:
        wanted = wanted_for_source(source, own, options, device)
        outcome = live.outcome(wanted)
    except LeftToTritonError as error:
        log_detail(__name__, "Triton compiles %s by itself, since %s", getattr(source, "name", source), error)
        if own.arch == driver.device(device).number:
            return None
        with plain_triton():  # in a replay, only code for the real GPU can run
            return triton.compile(source, None, {name: options[name] for name in options.keys() - _FOLLOWING_THE_ARCH})
    return too_large(live, wanted, outcome) if isinstance(outcome, Refusal) else _StatedHandle(live, source, outcome)


def too_large(live: Live, wanted: Wanted, refusal: Refusal) -> Any:
    """Triton compiles such a kernel, and fails only as it loads it, so a program may ask first. Any other raises."""
    if refusal.shared is None:
        live.image(wanted)
    return _TooLargeHandle(wanted, refusal, lambda: live.image(wanted))


class _StatedHandle(Handle):
    """As Triton's, it is loaded on the GPU that is current when it is first needed."""

    def __init__(self, live: Live, source: Any, image: LiveImage) -> None:
        self._built = source.fn, image.manifest, image.variant
        self._load = functools.partial(live.load, image)
        self.src = source

    @functools.cached_property
    def _loaded(self) -> Any:  # type: ignore[override]
        return self._load(driver.device_ordinal(), self.src.fn)

    @property
    def _parameters(self) -> tuple[str, ...]:
        return tuple(self.src.signature)

    def _init_handles(self) -> None:
        _ = self.function


class _TooLargeHandle(CompiledKernel):  # type: ignore[misc]
    module = None
    function = None
    _run = None

    def __init__(self, wanted: Wanted, refusal: Refusal, fail: Callable[[], object]) -> None:
        self.name = wanted.kernel.__name__
        self.hash = "0" * 64
        self.src = wanted.source(wanted.options).tritons
        self.metadata = types.SimpleNamespace(name=self.name, shared=refusal.shared, **wanted.options._asdict())
        self._init_handles = fail
