"""The tuner, inside each process of a workload. It times the cache's own images on the workload's own arguments."""

from collections import defaultdict
from typing import Any

import strata_kernels
from strata_build.workloads.hooks import append_row, cache_of
from strata_build.workloads.memory import SavedMemory
from strata_kernels import StrataError, Trial
from strata_kernels.format.signature import Constants, canonical, leaves
from strata_kernels.live.timing import Stopwatch
from strata_kernels.runtime.matching import generality
from strata_kernels.runtime.selection import Selection

_SHAPES_TIMED = 8  # for each variant and key


def install(cell_folder: str, timings: str) -> None:
    cache = cache_of(cell_folder)
    cache.on_choice = Timer(timings)
    strata_kernels.provide(cache)
    strata_kernels.activate(cache.installed.project, on_miss="warn")


class Timer:
    """Appends a line to its file for each launch that it times."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._shapes: defaultdict[str, set[str]] = defaultdict(set)

    def __call__(self, selection: Selection, key: Constants, trials: list[Trial], values: list[Any]) -> None:
        import torch

        # Only the variants that a launch would choose among.
        best = min(generality(trial.variant) for trial in trials)
        trials = [trial for trial in trials if generality(trial.variant) == best]
        if len(trials) < 2 or torch.cuda.is_current_stream_capturing():
            return
        if selection.level != "native":
            raise StrataError(f"{selection.device} is not an {selection.cell.arch}, and only native timings count.")
        variant = trials[0].variant
        row = {"kernel": variant.kernel, "constants": variant.constants, "signature": variant.signature, "key": key}
        shapes = self._shapes[canonical(row)]
        shape = str([getattr(leaf, "shape", leaf) for leaf in leaves(values)])
        if shape in shapes or len(shapes) >= _SHAPES_TIMED:
            return
        shapes.add(shape)

        restore = SavedMemory(values).restore  # a kernel may add to its outputs, or count in them
        with torch.cuda.device(selection.device.ordinal):
            measure = Stopwatch().microseconds
            times = [[trial.variant.config, trial.variant.without, measure(trial.launch, restore)] for trial in trials]
        restore()
        append_row(self.file, row | {"gpu": selection.device.name, "times": times})
