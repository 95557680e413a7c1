"""Where the verifier and the tuner come between a launch and its image."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from strata_kernels import _launcher
from strata_kernels.errors import StrataError
from strata_kernels.format.entries import KernelEntry, Variant
from strata_kernels.format.signature import MISSING, Arguments
from strata_kernels.runtime.launchers import Launcher
from strata_kernels.runtime.loading import make_launcher
from strata_kernels.runtime.matching import dispatch_slots
from strata_kernels.runtime.selection import Selection


class LaunchObserver(Protocol):
    def served(self, selection: Selection, variant: Variant, launcher: Launcher, function: Any) -> Launcher:
        """Gives what is called in the launcher's place. `function` is the jitted one, or None for `cache.kernel`."""

    def missed(self, error: StrataError) -> None:
        """No active cache serves a launch, an extension or a run of the compiler."""


class Trial(NamedTuple):
    """One way to serve a launch.

    Attributes:
        variant: The variant, with its `config`.
        launch: Runs that variant on the caller's own arguments, and so writes to the caller's outputs.
    """

    variant: Variant
    launch: Callable[[], Any]


# It gets the selected cell, the autotuner's key, the trials, and the launch's arguments.
OnChoice = Callable[[Selection, dict[str, Any], list[Trial], list[Any]], None]


def observed_launcher(
    on_choice: OnChoice, selection: Selection, kernel: KernelEntry, variants: list[Variant], chosen: Variant
) -> Launcher:
    names, constant = dispatch_slots(kernel)

    def runner(variant: Variant) -> Callable[..., Any]:
        launcher = make_launcher(selection, variant)
        return _launcher.Dispatcher(variant.label, names, constant, (MISSING,) * len(names), 0, lambda *_: launcher).run

    runners = [(variant, runner(variant)) for variant in variants]
    run_chosen = runner(chosen)
    one_tile = len({str([variant.meta[name] for name in kernel.constexprs]) for variant in variants}) == 1

    def launch(grid: Any, bound: Arguments) -> None:
        if callable(grid) or one_tile:  # a grid given as numbers suits one tile size alone
            trials = [Trial(variant, functools.partial(run, grid, (), bound)) for variant, run in runners]
            on_choice(selection, {}, trials, list(bound.values()))
        run_chosen(grid, (), bound)

    return launch
