"""Launches an image whose tile is smaller than its caller's, on the grid that the caller's function gives for it."""

from collections.abc import Mapping
from typing import Any

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import TileOverride, Variant
from strata_kernels.format.signature import Arguments
from strata_kernels.runtime.launchers import Launcher, LaunchFunction, as_function


class _NotingReads(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)


def follow_grid(grid: Any, values: Mapping[str, Any]) -> tuple[Any, set[str]]:
    """A grid's sizes, and the names that it read to get them."""
    noting = _NotingReads(values)
    return grid(noting) if callable(grid) else grid, noting.read


def overridden(launcher: Launcher, variant: Variant, override: TileOverride) -> LaunchFunction:
    launch_image = as_function(launcher, variant)
    settings = variant.meta

    def launch(grid: Any, bound: Arguments) -> None:
        sizes, read = follow_grid(grid, settings | bound | override.config)
        if ignored := sorted(set(override.grid) - read):
            raise LaunchError(
                f"{variant.label} was built with a smaller {ignored[0]}, and this launch's grid does not follow it. "
                f'Make the grid a function that reads meta["{ignored[0]}"], or remove the override from the project.'
            )
        launch_image(sizes, bound)

    return launch
