"""Puts an activation off until something is imported that compiles kernels, so that other programs pay nothing."""

import os
from collections.abc import Callable

from strata_kernels.interop.import_hooks import when_imported

_COMPILERS = ("triton", "torch.utils.cpp_extension", "tvm_ffi.cpp.extension")


def when_needed(activate: Callable[[str | None, str | None], None]) -> None:
    """It is called with the environment's `on_miss` and `record_misses`."""
    activated: list[None] = []

    def once(compiler: object) -> None:
        """A later import must not undo the program's own call of `activate`."""
        if not activated:
            activate(
                os.environ.get("STRATA_KERNELS_ON_MISS") or None, os.environ.get("STRATA_KERNELS_RECORD_MISSES") or None
            )
            activated.append(None)

    def answer_torch(torch: object) -> None:
        """A library may ask torch about the card before it imports Triton."""
        if os.environ.get("STRATA_KERNELS_AS"):
            once(torch)

    when_imported("torch", answer_torch)
    for compiler in _COMPILERS:
        when_imported(compiler, once)
