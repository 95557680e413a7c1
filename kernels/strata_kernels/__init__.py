"""Precompiled GPU kernels, loaded from per-arch wheels with no compiler at run time.

Importing this starts no CUDA context and imports neither torch nor Triton.

<!-- PYTEST_DONT_REWRITE: pytest rewrites a plugin's whole distribution, and warns of what is imported already. -->
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from strata_kernels.errors import (
    CacheError,
    DriverError,
    ExtensionError,
    LaunchError,
    MissError,
    MissWarning,
    StrataError,
    UnknownReleaseError,
    UnsupportedError,
    update_command,
)

if TYPE_CHECKING:
    from strata_kernels.activation.server import activate, deactivate
    from strata_kernels.audit.backends import BackendError, backend, choose_backend
    from strata_kernels.runtime.cache import Cache, FallbackWarning, Kernel, load, provide
    from strata_kernels.runtime.descriptors import Descriptor
    from strata_kernels.runtime.observers import Trial

__version__ = "0.3.0"
# Whether PyPI's strata-kernels is this project. Until it is, no wheel that requires that name may be published there.
IS_ON_PYPI = False

__all__ = [
    "BackendError",
    "Cache",
    "CacheError",
    "Descriptor",
    "DriverError",
    "ExtensionError",
    "FallbackWarning",
    "Kernel",
    "LaunchError",
    "MissError",
    "MissWarning",
    "StrataError",
    "Trial",
    "UnknownReleaseError",
    "UnsupportedError",
    "activate",
    "backend",
    "choose_backend",
    "deactivate",
    "load",
    "provide",
]

# Imported on first use: the build has no launcher, and a launch needs no binary reader.
_LAZY = {
    "activation.server": ("activate", "deactivate"),
    "audit.backends": ("BackendError", "backend", "choose_backend"),
    "runtime.cache": ("Cache", "FallbackWarning", "Kernel", "load", "provide"),
    "runtime.descriptors": ("Descriptor",),
    "runtime.observers": ("Trial",),
}


def __getattr__(name: str) -> Any:
    module = next((module for module, names in _LAZY.items() if name in names), None)
    if not module:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except ImportError as error:
        if "_launcher" not in str(error):
            raise
        raise CacheError(
            f"This strata-kernels has no working launcher ({error}). Install its built wheel, which "
            "`strata-build runtime` makes.",
            command=update_command(),
        ) from error
    return globals()[name]
