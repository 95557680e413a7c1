"""What exists: GPU archs, CUDA releases, the cells that they make, and what runs where.

<!-- PYTEST_DONT_REWRITE: pytest rewrites a plugin's whole distribution, and warns of what is imported already. -->
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from strata_matrix.cells import (
    ARCHS,
    BUILD_PLATFORM,
    CELLS,
    CUDAS,
    CURRENT_TRITON,
    KNOWN_RELEASES,
    LOCKED_PYTHONS,
    LOCKED_TORCHES,
    LOCKED_TRITONS,
    PLATFORMS,
    Arch,
    Cell,
    Cuda,
    MatrixError,
    Platform,
    Target,
    Version,
    arch_for,
    find_cell,
    platforms_with,
    this_platform,
    why_no_cell,
)

if TYPE_CHECKING:
    from strata_matrix.arch_list import cells_for, parse_archs
    from strata_matrix.drivers import driver_branch, newest_ptx, parse_driver, ptx_driver_floor
else:

    def __getattr__(name: str) -> Any:
        """A launch needs none of these, and starts sooner without them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "arch_list" if name in ("cells_for", "parse_archs") else "drivers"
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)


__all__ = [
    "ARCHS",
    "BUILD_PLATFORM",
    "CELLS",
    "CUDAS",
    "CURRENT_TRITON",
    "KNOWN_RELEASES",
    "LOCKED_PYTHONS",
    "LOCKED_TORCHES",
    "LOCKED_TRITONS",
    "PLATFORMS",
    "Arch",
    "Cell",
    "Cuda",
    "MatrixError",
    "Platform",
    "Target",
    "Version",
    "arch_for",
    "cells_for",
    "driver_branch",
    "find_cell",
    "newest_ptx",
    "parse_archs",
    "parse_driver",
    "platforms_with",
    "ptx_driver_floor",
    "this_platform",
    "why_no_cell",
]
