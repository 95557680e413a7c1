"""Activates a program that one cannot edit. Python imports this as it starts, if STRATA_KERNELS_ACTIVATE is set.

Unless a wheel holds runs of nvcc, nothing happens until Triton or an extension loader is imported. So the variable
may be set for a whole shell.
"""

import os

import strata_kernels
from strata_kernels.activation.deferring import when_needed


def _names(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _activate(on_miss: str | None, recording: str | None) -> None:
    for project in _names("STRATA_KERNELS_STRICT"):
        strata_kernels.activate(project, on_miss, record_misses=recording, strict=True)
    for project in _names("STRATA_KERNELS_ACTIVATE"):
        strata_kernels.activate(None if project == "*" else project, on_miss, record_misses=recording)


when_needed(_activate, [*_names("STRATA_KERNELS_STRICT"), *_names("STRATA_KERNELS_ACTIVATE")])
