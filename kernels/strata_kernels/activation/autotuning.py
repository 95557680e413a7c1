"""Takes the place of Autotuner.run: the config is one that the cache holds, and nothing is benchmarked."""

from collections.abc import Callable
from typing import Any, NamedTuple

from strata_kernels.activation.serving import ACTIVE, Found, make_dispatcher, served
from strata_kernels.errors import CacheError, MissError, StrataError
from strata_kernels.format.entries import Variant, tuning_id
from strata_kernels.interop.capture import describe_autotuned, look_at_config, pruned_configs, run_config, tuning_key
from strata_kernels.interop.source import unwrap
from strata_kernels.runtime.loading import check_devices
from strata_kernels.runtime.matching import generality
from strata_kernels.runtime.selection import Selection


class Held(NamedTuple):
    """One of the autotuner's configs, and the variant that serves it."""

    config: Any
    selection: Selection
    variant: Variant


class _Choice:
    """For one class of arguments and one value of the key. With no config, Triton tunes as usual."""

    def __init__(self, device: int) -> None:
        self.device, self.made = device, False
        self.config: Any = None


class ServedAutotuner:
    def __init__(self, tuner: Any) -> None:
        self.tuner, self.kernel = tuner, served(unwrap(tuner))
        self._dispatcher = make_dispatcher(self.kernel.kernel, list(tuner.keys), lambda bound, device: _Choice(device))
        self._seen_keys: set[str] = set()

    def run(self, triton_run: Callable[..., Any], grid: Any, args: tuple[Any, ...], given: dict[str, Any]) -> Any:
        choice = self._dispatcher.look_up(args, given)
        kwargs = dict(given, grid=grid, warmup=False)
        if not choice.made:
            choice.config = self._decide(args, kwargs, choice.device)
            choice.made = True
        if choice.config is None:
            with ACTIVE.compiling():
                return triton_run(self.tuner, *args, **kwargs)
        self.tuner.best_config = choice.config
        return run_config(self.tuner, choice.config, args, kwargs)

    def choose(self, held: list[Held], key: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The most specialised variant, and of those the one tuned for this key, or else for another."""

        def rank(each: Held) -> tuple[Any, ...]:
            variant = each.variant
            tuned = tuning_id(variant.kernel, variant.constants, variant.signature, key) in variant.tuned_for
            return generality(variant), not tuned, not variant.tuned_for

        return min(held, key=rank).config

    def _decide(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: int) -> Any:
        tuner = self.tuner

        def look(kernel: Any, bound: dict[str, Any]) -> Found | StrataError:
            check_devices(kernel.__name__, bound)
            try:
                return self.kernel.find(bound, device, explain=explain)
            except (MissError, CacheError) as error:
                return error

        configs, explain = pruned_configs(tuner, args, kwargs), False
        results = [(config, look_at_config(tuner, config, args, kwargs, look)) for config in configs]
        held = [Held(config, *found) for config, found in results if not isinstance(found, StrataError)]
        if not held:
            explain = True
            errors = [look_at_config(tuner, config, args, kwargs, look) for config in configs]
            nearest = min(
                (error for error in errors if isinstance(error, StrataError)), key=lambda error: len(str(error))
            )
            ACTIVE.miss(nearest, lambda: describe_autotuned(tuner, args, kwargs), device)
            return None
        key = tuning_key(tuner, args, kwargs)
        config = self.choose(held, key, args, kwargs)
        if len(configs) > 1 and str(key) not in self._seen_keys:
            # Triton resets these after it tunes a key, and a first call may count on that.
            self._seen_keys.add(str(key))
            tuner.pre_hook(tuner.nargs | kwargs | config.all_kwargs(), reset_only=True)
        tuner.nargs = None
        return config


def intercept(autotuner: Any) -> None:
    triton_run = autotuner.run

    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or len(self.configs) == 1:
            self.best_config = self.configs[0]
            return run_config(self, self.best_config, args, dict(kwargs, grid=grid, warmup=warmup))
        known = self.__dict__.get("_strata")
        if not known or known.kernel is not served(known.kernel.kernel):
            known = self._strata = ServedAutotuner(self)
        return known.run(triton_run, grid, args, kwargs)

    autotuner.run = run
