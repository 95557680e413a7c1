"""Lends our three packages to another Python, and nothing else of this environment."""

from pathlib import Path

from strata_build.store.own_code import PACKAGES

__all__ = ["PACKAGES", "lend_packages"]


def lend_packages(folder: Path) -> Path:
    """A folder for PYTHONPATH."""
    lent = folder / "lent"
    lent.mkdir()
    for name, path in PACKAGES.items():
        (lent / name).symlink_to(path)
    return lent
