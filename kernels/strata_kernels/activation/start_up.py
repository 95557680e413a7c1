"""Activates a program that one cannot edit. Python imports this as it starts, if STRATA_KERNELS_ACTIVATE is set.

Nothing happens until Triton or an extension loader is imported, so the variable may be set for a whole shell.
"""

import os

import strata_kernels
from strata_kernels.interop.import_hooks import when_imported

_activated: list[None] = []


def _names(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _activate(triton: object) -> None:
    """Only once, since a later import must not undo the program's own call of `activate`."""
    if _activated:
        return
    on_miss = os.environ.get("STRATA_KERNELS_ON_MISS") or None
    recording = os.environ.get("STRATA_KERNELS_RECORD_MISSES") or None
    for project in _names("STRATA_KERNELS_STRICT"):
        strata_kernels.activate(project, on_miss, record_misses=recording, strict=True)
    for project in _names("STRATA_KERNELS_ACTIVATE"):
        strata_kernels.activate(None if project == "*" else project, on_miss, record_misses=recording)
    _activated.append(None)


def _answer_torch(torch: object) -> None:
    """A library may ask torch about the card before it imports Triton."""
    if os.environ.get("STRATA_KERNELS_AS"):
        _activate(None)


when_imported("torch", _answer_torch)
for _compiler in ("triton", "torch.utils.cpp_extension", "tvm_ffi.cpp.extension"):
    when_imported(_compiler, _activate)
