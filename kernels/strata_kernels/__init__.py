"""Precompiled GPU kernels, loaded from per-arch wheels with no compiler at run time."""

from strata_kernels.errors import CacheError, DriverError, LaunchError, MissError, StrataError, UnsupportedError

__version__ = "0.1.0"

__all__ = ["CacheError", "DriverError", "LaunchError", "MissError", "StrataError", "UnsupportedError"]
