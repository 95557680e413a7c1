"""Lends our three packages to another Python, and nothing else of this environment."""

from pathlib import Path

import strata_build
import strata_kernels
import strata_matrix

PACKAGES = {module.__name__: Path(module.__path__[0]) for module in (strata_matrix, strata_kernels, strata_build)}


def lend_packages(folder: Path) -> Path:
    """A folder for PYTHONPATH."""
    lent = folder / "lent"
    lent.mkdir()
    for name, path in PACKAGES.items():
        (lent / name).symlink_to(path)
    return lent
