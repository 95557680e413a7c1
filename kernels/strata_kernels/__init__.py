"""Precompiled GPU kernels, loaded from per-arch wheels with no compiler at run time.

Importing this starts no CUDA context and imports neither torch nor Triton.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from strata_kernels._moved import OldNames
from strata_kernels.errors import CacheError, DriverError, LaunchError, MissError, StrataError, UnsupportedError

if TYPE_CHECKING:
    from strata_kernels.activation import MissWarning, activate
    from strata_kernels.audit.backends import BackendError, backend, choose_backend
    from strata_kernels.runtime.cache import Cache, FallbackWarning, Kernel
    from strata_kernels.runtime.descriptors import Descriptor

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Cache",
    "CacheError",
    "Descriptor",
    "DriverError",
    "FallbackWarning",
    "Kernel",
    "LaunchError",
    "MissError",
    "MissWarning",
    "StrataError",
    "UnsupportedError",
    "activate",
    "backend",
    "choose_backend",
    "load",
]

# Imported on first use: the build has no launcher, and a launch needs no binary reader.
_LAZY = {
    "activation": ("MissWarning", "activate"),
    "audit.backends": ("BackendError", "backend", "choose_backend"),
    "runtime.cache": ("Cache", "FallbackWarning", "Kernel"),
    "runtime.descriptors": ("Descriptor",),
}
_caches: dict[tuple[str, str | None], "Cache"] = {}
sys.meta_path.append(OldNames())


def load(project: str, *, version: str | None = None) -> "Cache":
    """A project's installed kernels. With `version`, cells of any other version are refused as stale."""
    if (project, version) not in _caches:
        try:
            from strata_kernels.runtime.cache import Cache
        except ImportError as error:
            raise CacheError(
                "This strata-kernels has no launcher, since it was installed from source with no C compiler. "
                'Run: pip install --force-reinstall --no-deps "$(strata-build runtime --out runtime)"'
            ) from error
        _caches.setdefault((project, version), Cache(project, version))
    return _caches[project, version]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
