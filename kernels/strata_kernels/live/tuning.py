"""An autotuner's question, and its answer."""

from __future__ import annotations

from typing import Any

from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.autotuners import look_at_config
from strata_kernels.live.wanted import Wanted, wanted_for_launch
from strata_matrix.tuples import NamedTuple


class TunedChoice(NamedTuple):
    position: int  # among the pruned configs
    without: str = ""
    microseconds: float | None = None  # None if it was not timed


class Tuning(NamedTuple):
    """An autotuner's launch."""

    tuner: Any
    configs: list[Any]  # those that its pruning leaves
    args: tuple[Any, ...]
    kwargs: Arguments
    device: int

    def launch_with(self, config: Any) -> tuple[Wanted, Arguments]:
        """What the config asks to be compiled, and the kernel's arguments under it. Raises as `wanted_for_launch`."""

        def look(kernel: Any, bound: Arguments) -> tuple[Wanted, Arguments]:
            return wanted_for_launch(kernel, bound, self.device), bound

        return look_at_config(self.tuner, config, self.args, self.kwargs, look)
