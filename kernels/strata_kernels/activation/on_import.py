"""Activates a project as its library is imported. Main wheels name `find_library`, so it is part of their format."""

import functools
import os
import warnings
from importlib.machinery import ModuleSpec

from strata_kernels.activation.deferring import when_needed
from strata_kernels.errors import UnknownReleaseError
from strata_kernels.interop.import_hooks import spec_that_calls

SWITCH = "STRATA_KERNELS_ON_IMPORT"


def find_library(project: str, module: str) -> ModuleSpec | None:
    """Asking whether the module exists activates nothing. Running it does."""
    if os.environ.get(SWITCH) == "0":
        return None
    return spec_that_calls(module, project, before=lambda: _activate_when_needed(project))


@functools.cache
def _activate_when_needed(project: str) -> None:
    when_needed(functools.partial(_activate, project), [project])


def _activate(project: str, on_miss: str | None, recording: str | None) -> None:
    """Nobody asked for this in so many words, so the library must go on working with any Triton."""
    from strata_kernels.activation.server import activate_unasked

    try:
        activate_unasked(project, on_miss, recording)
    except UnknownReleaseError as error:
        warnings.warn(f"The wheels of {project} are not used. {error}", stacklevel=1)
