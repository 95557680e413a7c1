"""Does what `triton.autotune` does around a launch, without its benchmarks."""

import contextlib
import copy
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from strata_kernels.format.signature import Arguments, NotAValueError, encode_constant
from strata_kernels.interop.device_queries import real_device
from strata_kernels.interop.patches import release_of
from strata_kernels.interop.triton.launches import bind, diverted, run_config, unwrap
from strata_matrix import Version

_FIRST_TO_SKIP_A_LONE_CONFIG = Version(3, 8)
_T = TypeVar("_T")


def pruned_configs(tuner: Any, args: tuple[Any, ...], kwargs: Arguments) -> list[Any]:
    tuner = copy.copy(tuner)  # pruning reads the arguments from the tuner, which other threads share
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    return list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)


def cache_key(tuner: Any, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Any, ...]:
    """Under which the autotuner remembers its choice."""
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    named = {name: value for name, value in given.items() if name in tuner.arg_names}
    dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
    return *(named[name] for name in tuner.keys if name in named), *dtypes


def is_benchmarked(pruned: list[Any]) -> bool:
    """Whether Triton would run these again and again, for an autotuner of several configs."""
    return len(pruned) > 1 or release_of(sys.modules["triton"]) < _FIRST_TO_SKIP_A_LONE_CONFIG


def note_as_tuned(tuner: Any, config: Any, pruned: list[Any], args: tuple[Any, ...], kwargs: Arguments) -> None:
    """Triton applies `reset_to_zero` after it tunes a new key, and a first call may count on that."""
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    if (key := cache_key(tuner, args, kwargs)) not in tuner.cache:
        tuner.cache[key] = config
        if is_benchmarked(pruned):
            tuner.pre_hook(given | config.all_kwargs(), reset_only=True)


def first_that_fits(tuner: Any, pruned: list[Any], args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """Passes over the configs that Triton's autotuner would, and benchmarks none. The last may fail at its launch."""
    if known := tuner.cache.get(cache_key(tuner, args, kwargs)):
        return known
    for config in pruned[:-1]:
        with contextlib.suppress(sys.modules["triton"].TritonError):
            compiled = run_config(tuner, config, args, kwargs | {"warmup": True})
            with real_device():  # it is the real GPU that must hold it
                compiled._init_handles()
            return config
    return pruned[-1]


def look_at_config(
    tuner: Any, config: Any, args: tuple[Any, ...], kwargs: Arguments, look: Callable[[Any, Arguments], _T]
) -> _T:
    """Takes a config through its pre_hook and any inner heuristics, and shows `look` the launch that results."""
    seen: list[_T] = []
    with diverted(lambda kernel, *args, **kwargs: seen.append(look(kernel, bind(kernel, args, kwargs))), unwrap(tuner)):
        run_config(tuner, config, args, kwargs)
    return seen[0]


def tuning_key(tuner: Any, args: tuple[Any, ...], kwargs: Arguments) -> dict[str, Any]:
    given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
    key = {}
    for name in tuner.keys if len(tuner.configs) > 1 else ():
        with contextlib.suppress(NotAValueError, KeyError):  # a tensor's dtype is in the signature already
            key[name] = encode_constant(given[name])
    return key
