"""What a served launch returns in place of Triton's compiled kernel, and Triton's launch hooks."""

import sys
from typing import TYPE_CHECKING, Any

from triton.compiler import CompiledKernel

from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import MISSING
from strata_kernels.runtime.selection import Selection

if TYPE_CHECKING:
    from strata_kernels.runtime.launchers import Launcher

_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def _owner_of_hooks() -> Any:
    knobs = sys.modules.get("triton.knobs")
    return knobs.runtime if knobs else CompiledKernel  # before 3.4


def launch_hooks() -> tuple[Any, Any]:
    """Those for entering and leaving a launch, with None for one that would do nothing."""
    owner = _owner_of_hooks()
    enter, leave = owner.launch_enter_hook, owner.launch_exit_hook
    return enter if getattr(enter, "calls", enter) else None, leave if getattr(leave, "calls", leave) else None


def watch_launch_hooks() -> list[tuple[Any, str, Any]]:
    owner = _owner_of_hooks()
    chains = [calls for name in _HOOKS if type(calls := getattr(getattr(owner, name), "calls", None)) is list]
    rows: list[tuple[Any, str, Any]] = [(vars(owner), name, vars(owner).get(name, MISSING)) for name in _HOOKS]
    return rows + [(calls, "", len(calls)) for calls in chains]


class Handle(CompiledKernel):  # type: ignore[misc]
    """Few programs look at it, so each attribute is worked out when it is first read."""

    module = None  # a later Triton would unload it with the handle

    def __init__(self, kernel: Any, selection: Selection, variant: Variant, launcher: "Launcher") -> None:
        self._built = kernel, selection.manifest, variant
        self._loaded = selection, launcher

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and "_built" in vars(self):
            from strata_kernels.interop.triton.handle_details import details

            self.__dict__.update(details(self, name))
        return object.__getattribute__(self, name)

    @property
    def _parameters(self) -> tuple[str, ...]:
        """Those that a launch of the handle gives."""
        return tuple(self._built[0].arg_names)

    def _init_handles(self) -> None:
        """The image is loaded already."""

    @property
    def run(self) -> Any:
        return self._run

    def launch_metadata(self, grid: Any, stream: int, *args: Any) -> Any:
        return super().launch_metadata(grid, stream, *args) if any(launch_hooks()) else None

    def as_target(self) -> Any:
        """What a dispatcher resolves a launch to: it calls the hooks that are set now, and returns this handle."""
        launcher = self._loaded[1]
        if callable(launcher) or any(launch_hooks()):
            from strata_kernels.interop.triton.handle_details import launch_by_name

            return launch_by_name(self, *launch_hooks())
        return launcher, self, ()
