"""What exists: GPU archs, CUDA releases, the cells that they make, and what runs where."""

from strata_matrix.arch_list import parse_archs
from strata_matrix.cells import (
    ARCHS,
    CELLS,
    CUDAS,
    CURRENT_TRITON,
    KNOWN_RELEASES,
    LOCKED_TRITONS,
    PLATFORMS,
    Arch,
    Cell,
    Cuda,
    MatrixError,
    Platform,
    Version,
    arch_for,
    cells_for,
    find_cell,
    why_no_cell,
)
from strata_matrix.targets import Target, driver_branch, newest_ptx, parse_driver, ptx_driver_floor

__all__ = [
    "ARCHS",
    "CELLS",
    "CUDAS",
    "CURRENT_TRITON",
    "KNOWN_RELEASES",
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
    "ptx_driver_floor",
    "why_no_cell",
]
