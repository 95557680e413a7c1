"""Puts an activation off until something is imported that compiles kernels, so that other programs pay nothing."""

import os
import sys
from collections.abc import Callable

from strata_kernels.interop.import_hooks import when_imported

_COMPILERS = ("triton", "torch.utils.cpp_extension", "tvm_ffi.cpp.extension")


def when_needed(activate: Callable[[str | None, str | None], None], projects: list[str]) -> None:
    """It is called with the environment's `on_miss` and `record_misses`. `*` stands for all projects."""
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

    if _hold_compiler_runs(projects):  # no import says that a program will start nvcc
        once(None)
    when_imported("torch", answer_torch)
    for compiler in _COMPILERS:
        when_imported(compiler, once)


def _hold_compiler_runs(projects: list[str]) -> bool:
    """As `Manifest.has_compiler_runs`, with none of its imports."""
    names = {"_".join(filter(None, each.lower().replace("-", "_").replace(".", "_").split("_"))) for each in projects}
    roots = [f"{entry or '.'}/strata_caches" for entry in sys.path]
    homes = [f"{root}/{name}" for root in roots for name in _listing(root) if names & {name, "*"}]
    return any(os.path.isdir(f"{home}/{cell}/runs") for home in homes for cell in _listing(home))


def _listing(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []
