"""The simulated card, inside each process of a workload."""

import functools
import sys
from pathlib import Path
from typing import Any

import strata_kernels
from strata_build.simulator.card import simulate_card
from strata_build.simulator.driver import Driver, Event, Skipped
from strata_build.simulator.options import Options
from strata_build.workloads.hooks import cache_of
from strata_build.workloads.references import Reference
from strata_build.workloads.simulating.journal import Journal
from strata_build.workloads.simulating.triton_lines import with_lines
from strata_kernels import StrataError
from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import Arguments
from strata_kernels.live import images
from strata_kernels.runtime.discovery import installed_projects
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.kinds import kind_named
from strata_kernels.runtime.launchers import Launcher, as_function
from strata_kernels.runtime.selection import Selection


def install(folder: str, card: list[Any], options: list[Any], cell_folder: str | None) -> None:
    """With no cell, the installed wheels serve what they hold."""
    journal = Journal(Path(folder))

    def note(event: Event) -> None:
        journal.add_event(event)
        if isinstance(event, Skipped):
            print(f"strata-build: a launch is skipped, so its outputs are incomplete: {event}.", file=sys.stderr)

    driver = simulate_card(Device(*card), Options(*options))
    driver.on_event = note
    driver.on_launch = journal.add_launch
    observer = _Locator(driver, journal if cell_folder else None)
    images.observers.append(observer)
    if cell_folder:
        strata_kernels.provide(cache := cache_of(cell_folder))
        cache.observer = observer
        strata_kernels.activate(cache.installed.project, on_miss="compile")
        return
    for project in installed_projects():
        strata_kernels.load(project).observer = observer
    strata_kernels.activate()


class _Locator:
    def __init__(self, driver: Driver, misses: Journal | None) -> None:
        self._driver = driver
        self._misses = misses

    def served(self, selection: Selection, variant: Variant, launcher: Launcher, function: Any) -> Launcher:
        if not kind_named(variant.kind).is_triton:
            return launcher
        reference = Reference(selection, variant, function)
        start = as_function(launcher, variant)

        def launch(grid: Any, bound: Arguments) -> None:
            locate = functools.partial(with_lines, driver=self._driver, reference=reference, grid=grid, bound=bound)
            with self._driver.locating(locate):
                start(grid, bound)

        return launch

    def missed(self, error: StrataError) -> None:
        if self._misses:
            self._misses.add_miss(str(error))
