"""The one owner of `triton.compile`, through which Triton's own JIT, Inductor and some programs get their kernels."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.interop.device_queries import real_device
from strata_kernels.interop.patches import Patches
from strata_kernels.interop.thread_flags import ThreadFlag

# It takes the source, the target and the options. It gives a handle, or None to leave the job to Triton.
Compile = Callable[[Any, Any, dict[str, Any]], Any]
_HOMES = ("triton", "triton.compiler", "triton.compiler.compiler")
own_compiler = ThreadFlag()  # while it is set, calls of `triton.compile` are Triton's own


@contextlib.contextmanager
def plain_triton() -> Iterator[None]:
    """Triton compiles by itself, for the real GPU."""
    with own_compiler.set(), real_device():
        yield


def take_compiles(patches: Patches, compile: Compile) -> None:
    def patch(triton: Any) -> None:
        original = triton.compile

        # A kernel that has run keeps this, even after the patches are undone.
        @functools.wraps(original)
        def taken(src: Any, target: Any = None, options: Any = None, **rest: Any) -> Any:
            handle = None if patches.undone or own_compiler.is_set else compile(src, target, dict(options or {}))
            return original(src, target, options, **rest) if handle is None else handle

        for home in _HOMES:
            patches.set(sys.modules[home], "compile", taken)

    patches.apply_to("triton", patch)
