"""Compiles an autotuner's configs side by side, and lets the card say which is fastest, and with which lowerings."""

import functools
import itertools
import logging
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure

from strata_kernels.format.signature import Arguments, canonical
from strata_kernels.interop.device_queries import on_device
from strata_kernels.live.entries import NEEDLESS, LiveImage, Outcome
from strata_kernels.live.images import Live
from strata_kernels.live.progress import wait_for
from strata_kernels.live.timing import Stopwatch
from strata_kernels.live.tuning import TunedChoice, Tuning
from strata_kernels.live.wanted import LeftToTritonError, Wanted
from strata_kernels.lowering import fitting, gates
from strata_kernels.lowering.prefetch import PREFETCH
from strata_kernels.lowering.table import TENSOR_CORES, switches_of
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.launchers import as_function
from strata_kernels.runtime.loading import make_launcher

_LAST_RESORTS = 3  # where all configs look hopeless, so many of the lightest are built all the same
_WITHIN_REACH = 1.5  # of the best time, where another config might close the gap
_NOISE = 0.98  # a lowering is switched off only for a larger gain
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Config:
    position: int
    wanted: Wanted
    bound: Arguments
    weight: float


@dataclass(frozen=True)
class _Built:
    config: _Config
    image: LiveImage
    without: str


class Trials:
    def __init__(self, live: Live, tuning: Tuning) -> None:
        self._live = live
        self._tuning = tuning
        self._arch = live.arch_on(tuning.device)
        self._started: dict[tuple[_Config, str], Future[Outcome]] = {}
        self._times: dict[str, float] = {}
        self._failure: Exception | None = None
        self._is_over = False
        self.is_complete = True  # no config was lost to a failure that may pass

    def first_lean(self) -> TunedChoice:
        """With no timing, the author's order decides, as it does in a build."""
        waiting = iter(self._configs())
        configs: list[_Config] = []
        built: list[_Built] = []
        # The first that compiles is often good. If it is not, the next ones compile side by side.
        while batch := list(itertools.islice(waiting, self._live.compiling.jobs if self._has_compiled() else 1)):
            configs += batch
            for job in [self._start(config, "") for config in batch]:
                built += self._results([job])
                if built and built[-1].image.variant.spills <= gates.HEAVY_SPILLS:
                    self._is_over = True
                    return TunedChoice(built[-1].config.position)
        best = min(built or self._last_resorts(configs), key=lambda each: each.image.variant.spills)
        return TunedChoice(best.config.position)

    def fastest(self) -> TunedChoice:
        start = time.monotonic()
        configs = [self._start(config, "")[0] for config in self._configs()]
        self._start_ahead(configs)
        built = self._results([(config, "") for config in configs]) or self._last_resorts(configs)
        best = min(built, key=self._time)
        switches = switches_of(best.image.variant)
        jobs = [self._start(best.config, switch) for switch in switches if switch != TENSOR_CORES]
        if TENSOR_CORES in switches:
            jobs += [self._start(config, TENSOR_CORES) for config in self._worth_multiply_adds(built, best)]
        for other in self._results(jobs):
            if self._time(other) < _NOISE * self._time(best):
                best = other
        self._is_over = True
        self._tell_autotuner(built, best, time.monotonic() - start)
        return TunedChoice(best.config.position, best.without, round(self._time(best), 2))

    def _has_compiled(self) -> bool:
        return any(future.exception() or future.result() != NEEDLESS for future in self._started.values())

    def _configs(self) -> Iterable[_Config]:
        for position, config in enumerate(self._tuning.configs):
            wanted, bound = self._tuning.launch_with(config)
            try:
                yield _Config(position, wanted, bound, fitting.weight_of(wanted.ir))
            except CompileTimeAssertionFailure as error:  # as Triton's autotuner does
                self._failure = error

    def _start_ahead(self, configs: list[_Config]) -> None:
        """Spare cores start on what may be wanted once the configs are timed, whose stages matter little."""
        if not ("mma" in self._arch.features and fitting.is_old(self._arch)):
            return
        by_weight = sorted((each for each in configs if each.weight), key=lambda each: each.weight)
        tiles: dict[str, _Config] = {}
        for config in by_weight:
            tiles.setdefault(canonical([config.wanted.constants, config.wanted.options.num_warps]), config)
        jobs = [(config, switch) for config in tiles.values() for switch in (TENSOR_CORES, PREFETCH.name)]
        for job in jobs[: max(1, self._live.compiling.jobs // 2)]:
            self._start(*job)

    def _start(self, config: _Config, without: str, *, has_rivals: bool = True) -> tuple[_Config, str]:
        def is_hopeless() -> bool:
            done = [
                (other, future)
                for (other, way), future in list(self._started.items())
                if way == without and future.done()
            ]
            tried = [fitting.Tried(other.weight, _spills(future)) for other, future in done]
            return self._is_over or fitting.is_hopeless(self._arch, config.weight, tried)

        self._started[config, without] = self._live.start(config.wanted, without, is_hopeless if has_rivals else None)
        return config, without

    def _results(self, jobs: list[tuple[_Config, str]]) -> list[_Built]:
        futures = [self._started[job] for job in jobs]
        wait_for(futures, f"{self._tuning.tuner.base_fn.__name__} for {self._arch}")
        built = []
        for (config, without), future in zip(jobs, futures, strict=True):
            try:
                outcome = future.result()
            except CompileError as error:
                _log.warning("strata-kernels: a config of %s is passed over: %s", config.wanted.kernel.__name__, error)
                self._failure = error
                self.is_complete = False
                continue
            if isinstance(outcome, LiveImage):
                built.append(_Built(config, outcome, without))
            elif outcome.by_launcher:
                raise LeftToTritonError(f"it {outcome.reason}")
        return built

    def _last_resorts(self, configs: list[_Config]) -> list[_Built]:
        """Raises the lightest config's error, if none can be built."""
        lightest = sorted(configs, key=lambda each: each.weight)
        given_up = [each for each in lightest if _was_given_up(self._started[each, ""])]
        for first in range(0, len(given_up), _LAST_RESORTS):
            batch = given_up[first : first + _LAST_RESORTS]
            if built := self._results([self._start(config, "", has_rivals=False) for config in batch]):
                return built
        if self._failure and not (configs and self.is_complete):
            raise self._failure
        return [_Built(lightest[0], self._live.image(lightest[0].wanted), "")]

    def _worth_multiply_adds(self, built: list[_Built], best: _Built) -> list[_Config]:
        """Those compile slowly, so only the lightest config tries them, unless it is faster for that."""
        lightest = min(built, key=lambda each: each.config.weight)
        for probe in self._results([self._start(lightest.config, TENSOR_CORES)]):
            if self._time(probe) < min(self._time(lightest), _WITHIN_REACH * self._time(best)):
                quickest = sorted(built, key=self._time)[: self._live.compiling.jobs]
                return [lightest.config, *(each.config for each in quickest)]
        return []

    def _time(self, built: _Built) -> float:
        """In microseconds. Configs that give the same code on the same constants are timed once."""
        variant = built.image.variant
        config = self._tuning.configs[built.config.position]
        key = repr([variant.sha256, variant.constants, config.kwargs, config.pre_hook])
        if key not in self._times:
            with on_device(self._tuning.device):
                self._times[key] = self._measure(built)
        return self._times[key]

    def _measure(self, built: _Built) -> float:
        """With the hooks that Triton's autotuner calls around each run."""
        tuner, configs, args, kwargs, device = self._tuning
        config = configs[built.config.position]
        named = dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs()
        variant = built.image.variant
        start = as_function(make_launcher(self._live.selection(built.image, device), variant), variant)

        def before() -> None:
            if config.pre_hook:
                config.pre_hook(named)
            tuner.pre_hook(named)

        def launch() -> None:
            try:
                start(kwargs["grid"], built.config.bound)
            except Exception as error:
                tuner.post_hook(named, exception=error)
                raise

        after = functools.partial(tuner.post_hook, named, exception=None)
        if not tuner._do_bench:
            return self._stopwatch.microseconds(launch, before, after)
        quantiles = tuner._do_bench(lambda: [step() for step in (before, launch, after)], quantiles=(0.5, 0.2, 0.8))
        return 1000 * float(quantiles[0] if isinstance(quantiles, list | tuple) else quantiles)

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def _tell_autotuner(self, built: list[_Built], best: _Built, seconds: float) -> None:
        """What programs read from an autotuner that has timed its configs."""
        tuner = self._tuning.tuner
        configs = self._tuning.configs
        times: dict[Any, list[float]] = {config: [float("inf")] * 3 for config in configs}
        times |= {configs[each.config.position]: [self._time(each) / 1000] * 3 for each in (*built, best)}
        tuner.configs_timings = times
        tuner.bench_time = seconds
        winner = configs[best.config.position]
        if sys.modules["triton.knobs"].autotuning.print:
            without = best.without and f", without {best.without}"
            print(f"Autotuning {tuner.base_fn.__name__} took {seconds:.2f}s, and chose {winner}{without}")


def _was_given_up(future: "Future[Outcome]") -> bool:
    outcome = None if future.exception() else future.result()
    return outcome is not None and not isinstance(outcome, LiveImage) and outcome.is_hopeless


def _spills(future: "Future[Outcome]") -> int:
    if _was_given_up(future):
        return fitting.BEYOND_HELP if future.result() != NEEDLESS else 0
    outcome = None if future.exception() else future.result()
    return outcome.variant.spills if isinstance(outcome, LiveImage) else 0
