"""Compiles a graph's kernels for torch.compile, side by side. Inductor then asks for each, and times them itself."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from strata_kernels.errors import log_detail
from strata_kernels.interop.device_queries import on_device
from strata_kernels.interop.inductor.hooks import retarget
from strata_kernels.interop.inductor.kernels import compile_arguments, describe_kernel
from strata_kernels.live.entries import Refusal
from strata_kernels.live.images import Live
from strata_kernels.live.notes import keep_note
from strata_kernels.live.wanted import LeftToTritonError, wanted_for_source


def start_kernel(
    live: Live, autotuner: Any, device: int, compile_as_usual: Callable[[], None]
) -> Callable[[], None] | None:
    """What finishes the job, or None for a kernel that is left to Triton."""
    try:
        arch = live.arch_on(device)
        target = sys.modules["triton.backends.compiler"].GPUTarget("cuda", arch.number, 32)
        configs = list(autotuner.configs or ())
        stated = [compile_arguments(autotuner, config) for config in configs]
        wanted = [wanted_for_source(source, target, options, device) for source, options in stated]
    except LeftToTritonError as error:
        log_detail(__name__, "Triton compiles %s by itself, since %s", autotuner.fn.__name__, error)
        return None
    futures = []
    with contextlib.suppress(sys.modules["triton"].CompilationError):  # Inductor meets it again, and reports it
        futures = [live.start(each) for each in wanted if not live.has(each)]
        if wanted:
            keep_note(live, wanted[0], lambda: (describe_kernel(autotuner), None), *map(str, configs))

    def finish() -> None:
        if futures:
            from strata_kernels.live.progress import wait_for

            wait_for(futures, f"{autotuner.fn.__name__} for {arch}")
            with contextlib.suppress(LeftToTritonError):
                fitting = [
                    config
                    for config, each in zip(configs, wanted, strict=True)
                    if not isinstance(live.outcome(each), Refusal)
                ]
                autotuner.configs = fitting or configs
        retarget(autotuner, arch.number)
        with on_device(device):
            compile_as_usual()

    return finish
