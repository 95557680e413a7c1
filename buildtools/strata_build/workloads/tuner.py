"""The tuner, inside each process of a workload. It times the cache's own images on the workload's own arguments."""

import functools
import json
import statistics
from collections.abc import Callable
from typing import Any

import strata_kernels
from strata_kernels import _launcher
from strata_kernels.activation import autotuning
from strata_kernels.errors import StrataError
from strata_kernels.format.entries import Variant
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import MISSING, leaves
from strata_kernels.interop.capture import run_config
from strata_kernels.runtime import cache
from strata_kernels.runtime.discovery import Installed, canonical_name, find_installed
from strata_kernels.runtime.loading import Launcher, make_launcher
from strata_kernels.runtime.matching import dispatch_slots, generality, matching_variants
from strata_kernels.runtime.selection import Selection

_REPEATS = 15
_CACHE_FLUSH_BYTES = 256 << 20
_SHAPES_TIMED = 8  # for each variant of a declared kernel

Trials = list[tuple[Variant, Callable[[], Any]]]


def install(cell_folder: str, timings: str) -> None:
    manifest = Manifest(cell_folder)
    only = Installed(manifest.project, (manifest,), {}, None)
    _Timer.file, _Timer.project = timings, manifest.project
    vars(cache).update(
        find_installed=lambda project: only if canonical_name(project) == only.project else find_installed(project),
        Kernel=_TimedKernel,
    )
    vars(autotuning).update(ServedAutotuner=_TimedAutotuner)
    strata_kernels.activate(manifest.project, on_miss="warn")


class _Timer:
    file: str
    project: str

    @classmethod
    def time_all(cls, selection: Selection, key: dict[str, Any], trials: Trials, values: list[Any]) -> None:
        import torch

        # Only the variants that a launch would choose among.
        best = min(generality(variant) for variant, _ in trials)
        trials = [(variant, launch) for variant, launch in trials if generality(variant) == best]
        if selection.manifest.project != cls.project or len(trials) < 2 or torch.cuda.is_current_stream_capturing():
            return
        if selection.level != "native":
            raise StrataError(f"{selection.device} is not an {selection.cell.arch}, and only native timings count.")
        tensors = [getattr(leaf, "base", leaf) for leaf in leaves(values)]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if isinstance(t, torch.Tensor)}
        saved = [(storage, storage.clone()) for storage in storages.values()]

        def restore() -> None:
            """A kernel may add to its outputs, or count in them."""
            for storage, copy in saved:
                storage.copy_(copy)

        with torch.cuda.device(selection.device.ordinal):
            times = [[variant.config, _microseconds(launch, restore)] for variant, launch in trials]
        restore()
        variant = trials[0][0]
        row = {"kernel": variant.kernel, "constants": variant.constants, "signature": variant.signature, "key": key}
        with open(cls.file, "ab", buffering=0) as file:
            file.write(f"{json.dumps(row | {'gpu': selection.device.name, 'times': times})}\n".encode())


def _microseconds(launch: Callable[[], Any], restore: Callable[[], None]) -> float:
    import torch

    flush = torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(1 + _REPEATS)]
    for start, end in events:
        restore()
        flush.zero_()  # it also keeps the GPU busy while the host gets ahead
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return float(1000 * statistics.median(start.elapsed_time(end) for start, end in events[1:]))


class _TimedAutotuner(autotuning.ServedAutotuner):
    def choose(
        self, held: list[autotuning.Held], key: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        trials: Trials = [
            (each.variant, functools.partial(run_config, self.tuner, each.config, args, kwargs)) for each in held
        ]
        _Timer.time_all(held[0].selection, key, trials, [*args, *kwargs.values()])
        return super().choose(held, key, args, kwargs)


class _TimedKernel(cache.Kernel):
    def _resolve(self, bound: dict[str, Any], device: int) -> Launcher:
        selection, call = self._call(bound, device)
        chosen = self._launcher_of(selection, self._choose(selection, call))
        variants = [
            variant for variant in matching_variants(selection.manifest, call) if not selection.why_not(variant)
        ]
        shapes: set[str] = set()

        def launch(grid: Any, bound: dict[str, Any]) -> None:
            shape = str([getattr(leaf, "shape", leaf) for leaf in leaves(list(bound.values()))])
            # A grid given as numbers suits one tile size alone.
            fits_any = callable(grid) or len({str(self._tiles(variant)) for variant in variants}) == 1
            if fits_any and shape not in shapes and len(shapes) < _SHAPES_TIMED:
                shapes.add(shape)
                trials: Trials = [
                    (variant, functools.partial(self._launcher_of(selection, variant), grid, (), bound))
                    for variant in variants
                ]
                _Timer.time_all(selection, {}, trials, list(bound.values()))
            chosen(grid, (), bound)

        return launch

    def _tiles(self, variant: Variant) -> list[Any]:
        return [variant.settings[name] for name in self._entry.constexprs]

    def _launcher_of(self, selection: Selection, variant: Variant) -> Callable[..., Any]:
        names, constant = dispatch_slots(self._entry)
        target = make_launcher(selection, variant)
        return _launcher.Dispatcher(variant.label, names, constant, (MISSING,) * len(names), 0, lambda *_: target).run
