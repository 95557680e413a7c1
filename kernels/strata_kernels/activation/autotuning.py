"""Serves a kernel under `triton.autotune`: with a config that a wheel holds, or else the one that the card chooses."""

import contextlib
import functools
from typing import Any

from strata_kernels.activation.active import autotuners_miss
from strata_kernels.activation.serving import Found, RepeatedMiss, ServedKernel, make_dispatcher
from strata_kernels.errors import CacheError, MissError, StrataError, UnsupportedError, log_detail
from strata_kernels.format.entries import tuning_id
from strata_kernels.format.signature import Arguments, Constants
from strata_kernels.interop.triton.autotuners import look_at_config, note_as_tuned, pruned_configs, tuning_key
from strata_kernels.interop.triton.launches import diverted, packed, run_config
from strata_kernels.runtime.matching import generality


class Held:
    """One of the autotuner's configs, and the variant that serves it."""

    def __init__(self, config: Any, found: Found) -> None:
        self.config = config
        (self.cache, self.selection, self.variant) = found


def rank_of(held: Held, key: Constants) -> tuple[Any, ...]:
    """Least for the most specialised variant, and of those the one tuned for this key, or else for another."""
    variant = held.variant
    tuned = tuning_id(variant.kernel, variant.constants, variant.signature, key) in variant.tuned_for
    return generality(variant), not tuned, not variant.tuned_for, bool(variant.without)


class _Decision:
    """For one class of arguments and one value of the key."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.is_made = False
        self.config: Any = None  # None if Triton's autotuner is left to choose
        self.without = ""
        self.has_missed = False
        self.failure: RepeatedMiss | None = None


class ServedAutotuner:
    def __init__(self, tuner: Any, served: ServedKernel) -> None:
        self.tuner = tuner
        self.served = served
        self._dispatcher = make_dispatcher(served.kernel, list(tuner.keys), lambda bound, device: _Decision(device))
        # This one launches by itself what `_remember` has told it, and hands any other launch back.
        self._shortcut = make_dispatcher(served.kernel, list(tuner.keys), lambda bound, device: None)
        self._conditions: list[tuple[Any, str, Any]] = [(vars(tuner), "fn", tuner.fn)]
        self._conditions += [(vars(tuner), "configs", tuner.configs)]
        self._watched_configs: set[int] = set()
        self._is_direct = tuner.fn is served.kernel and not served.is_unusual
        if self._is_direct:
            served.active.interceptor.offer_shortcut(tuner, self._shortcut, served.watched, self._conditions)

    def run(self, grid: Any, args: tuple[Any, ...], given: Arguments) -> Any:
        decision = self._dispatcher.look_up(packed(self.served.kernel, args) if self.served.has_rest else args, given)
        kwargs = dict(given, grid=grid, warmup=False)
        is_new = not decision.is_made
        if is_new:
            self._decide(decision, args, kwargs)
            decision.is_made = True
        if decision.failure:
            decision.failure()
        if decision.config is None:
            with autotuners_miss.set():
                return self.served.active.interceptor.triton_autotune(self.tuner, *args, **kwargs)
        self.tuner.best_config = decision.config
        if not is_new:
            return self._run_config(decision.config, decision.without, args, kwargs)
        with autotuners_miss.set() if decision.has_missed else contextlib.nullcontext():
            handle = self._run_config(decision.config, decision.without, args, kwargs)
        if self._is_direct:
            self._remember(decision.config, decision.without, args, given)
        return handle

    def _run_config(self, config: Any, without: str, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        if not without:
            return run_config(self.tuner, config, args, kwargs)
        launch = self.served.switched(without).launch
        with diverted(
            lambda kernel, *args, grid, warmup, **kwargs: launch(grid, warmup, args, kwargs), self.served.kernel
        ):
            return run_config(self.tuner, config, args, kwargs)

    def _remember(self, config: Any, without: str, args: tuple[Any, ...], given: Arguments) -> None:
        """A config can be skipped if all that it does is to choose the image, which then tells the grid its values."""
        passed = {param.name for param in self.served.kernel.params if not param.is_constexpr}
        are_plain = all(type(value) in (int, bool, str) for value in config.kwargs.values())
        defaulted = {param.name for param in self.served.kernel.params if param.has_default}
        if config.pre_hook or not are_plain or not (passed | defaulted).isdisjoint(config.kwargs):
            return
        target = self.served.switched(without).dispatcher.look_up(args, given | config.all_kwargs())
        if type(target) is tuple:
            if id(config) not in self._watched_configs:
                self._watched_configs.add(id(config))
                self._conditions += [(vars(config), name, vars(config)[name]) for name in ("pre_hook", "num_warps")]
                self._conditions += [(config.kwargs, name, value) for name, value in config.kwargs.items()]
            self._shortcut.remember(args, given, (*target[:2], ((vars(self.tuner), "best_config", config),)))

    def _decide(self, decision: _Decision, args: tuple[Any, ...], kwargs: Arguments) -> None:
        tuner = self.tuner
        configs = pruned_configs(tuner, args, kwargs)
        if not look_at_config(tuner, configs[0], args, kwargs, lambda _, bound: self.served.takes_devices_of(bound)):
            return
        # With no wheel at all, one config says as much as every one.
        asked = configs if self.served.active.caches else configs[:1]
        results = [(config, self._find(config, args, kwargs, decision.device, explain=False)) for config in asked]
        if held := [Held(config, each) for config, found in results if isinstance(found, list) for each in found]:
            best = self._choose(held, tuning_key(tuner, args, kwargs), args, kwargs)
            decision.config = best.config
            decision.without = best.variant.without
        else:
            decision.has_missed = True
            decision.failure = self._miss(asked, args, kwargs, decision.device)
            if not decision.failure:
                self._decide_live(decision, configs, args, kwargs)
        if decision.config:
            note_as_tuned(tuner, decision.config, configs, args, kwargs)

    def _find(
        self, config: Any, args: tuple[Any, ...], kwargs: Arguments, device: int, *, explain: bool
    ) -> list[Found] | StrataError:
        def look(kernel: Any, bound: Arguments) -> list[Found] | StrataError:
            try:
                return list(self.served.find(bound, device, explain=explain))
            except (MissError, CacheError) as error:
                return error

        return look_at_config(self.tuner, config, args, kwargs, look)

    def _choose(self, held: list[Held], key: Constants, args: tuple[Any, ...], kwargs: Arguments) -> Held:
        best = min(held, key=lambda each: rank_of(each, key))
        if best.cache.on_choice:
            from strata_kernels.runtime.observers import Trial

            trials = [
                Trial(
                    each.variant, functools.partial(self._run_config, each.config, each.variant.without, args, kwargs)
                )
                for each in held
                if each.cache is best.cache
            ]
            best.cache.on_choice(best.selection, key, trials, [*args, *kwargs.values()])
        return best

    def _miss(self, configs: list[Any], args: tuple[Any, ...], kwargs: Arguments, device: int) -> RepeatedMiss | None:
        """None if it may be compiled."""

        def describe() -> Any:
            from strata_kernels.interop.triton.capture import describe_autotuned

            return describe_autotuned(self.tuner, args, kwargs)

        errors = (self._find(config, args, kwargs, device, explain=True) for config in configs)
        nearest = min((error for error in errors if isinstance(error, StrataError)), key=lambda error: len(str(error)))
        active = self.served.active
        may_compile = active.miss(nearest, describe, device, is_strict=active.is_strict_about(self.served.kernel))
        return None if may_compile else RepeatedMiss(nearest)

    def _decide_live(self, decision: _Decision, configs: list[Any], args: tuple[Any, ...], kwargs: Arguments) -> None:
        from strata_kernels.live.choices import choose
        from strata_kernels.live.tuning import Tuning
        from strata_kernels.live.wanted import LeftToTritonError, NeedsJitError

        tuning = Tuning(self.tuner, list(configs), args, kwargs, decision.device)
        try:
            choice = choose(self.served.active.live(), tuning)
        except (LeftToTritonError, NeedsJitError) as error:
            log_detail(__name__, "Triton's autotuner chooses for %s: %s", self.served.kernel.__name__, error)
        except UnsupportedError as error:
            decision.failure = RepeatedMiss(error)
        else:
            decision.config = tuning.configs[choice.position]
            decision.without = choice.without
