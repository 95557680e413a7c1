"""Which config an autotuner uses where no wheel says. A choice is kept in the local cache, and decides only speed."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING

from strata_kernels.errors import StrataError
from strata_kernels.format.signature import reference_to
from strata_kernels.interop.triton.autotuners import cache_key, is_benchmarked
from strata_kernels.interop.triton.launches import unwrap
from strata_kernels.live.entries import LiveImage
from strata_kernels.live.images import Live
from strata_kernels.live.notes import keep_note
from strata_kernels.live.tuning import TunedChoice, Tuning
from strata_kernels.live.wanted import Wanted
from strata_kernels.runtime import driver

if TYPE_CHECKING:
    from strata_kernels.format.recording import Launch
    from strata_kernels.format.tuning import Winner

_PART = "choice.json"


def choose(live: Live, tuning: Tuning) -> TunedChoice:
    """Raises as `wanted_for_launch` and `Live.image` do."""
    choice, wanted = _choose(live, tuning)
    tuner, configs, args, kwargs, device = tuning

    def describe() -> tuple[Launch, Winner | None]:
        from strata_kernels.format.tuning import Winner
        from strata_kernels.interop.triton.capture import describe_autotuned, describe_config

        launch = describe_autotuned(tuner, args, kwargs)
        gpu = driver.device(device)
        arch = live.arch_on(device)
        if choice.microseconds is None or arch.number != gpu.number:  # only native timings count as tuning
            return launch, None
        config = describe_config(launch, tuner, configs[choice.position], args, kwargs)
        about = arch.name, launch.function, launch.constants, launch.signature, launch.key
        return launch, Winner(*about, config, gpu.name, choice.microseconds, choice.without)

    keep_note(live, wanted, describe, cache_key(tuner, args, kwargs), choice)
    return choice


def _choose(live: Live, tuning: Tuning) -> tuple[TunedChoice, Wanted]:
    kernel = unwrap(tuning.tuner)
    tuner_key = cache_key(tuning.tuner, tuning.args, tuning.kwargs)
    is_timed = _is_timed(live, tuning)
    listed = [repr(config.all_kwargs()) for config in tuning.configs]
    card = driver.device(tuning.device).name
    key = live.key("choice", tuning.device, reference_to(kernel), kernel.src, listed, repr(tuner_key), card, is_timed)
    kept = _kept(live, key)
    # The program may have filled the autotuner's own cache, as some libraries do from a file.
    if (own := tuning.tuner.cache.get(tuner_key)) and not (kept and tuning.configs[kept.position] is own):
        if not any(config is own for config in tuning.configs):
            tuning.configs.append(own)
        kept = TunedChoice([*map(id, tuning.configs)].index(id(own)))
    if kept:
        wanted = tuning.launch_with(tuning.configs[kept.position])[0]
        # It may have been chosen for other constexprs, which the autotuner's key need not name.
        if isinstance(live.outcome(wanted, kept.without), LiveImage):
            return kept, wanted
    from strata_kernels.live.trials import Trials

    tuning.tuner.cache.pop(tuner_key, None)  # so that its arguments are reset, as after any tuning
    trials = Trials(live, tuning)
    choice = trials.fastest() if is_timed else trials.first_lean()
    if not kept and trials.is_complete:
        with live.cache.making(key, patience=10):  # ranks that tuned at once all take the first one's choice
            choice = _kept(live, key) or choice
            live.cache.put(key, {_PART: json.dumps(choice).encode()})
    return choice, tuning.launch_with(tuning.configs[choice.position])[0]


def _kept(live: Live, key: str) -> TunedChoice | None:
    entry = live.cache.get(key)
    return TunedChoice(*json.loads(entry.read(_PART))) if entry else None


def _is_timed(live: Live, tuning: Tuning) -> bool:
    """A kernel is run more than once only where Triton would do that, since its author has then allowed for it."""
    setting = os.environ.get("STRATA_KERNELS_TUNE", "").strip()
    if setting not in ("", "0", "1"):
        raise StrataError(f"STRATA_KERNELS_TUNE is {setting!r}. Give 0 or 1, or unset it.")
    gpu = driver.device(tuning.device)
    is_own_hardware = live.arch_on(tuning.device).number == gpu.number
    if gpu.is_simulated:  # its times say nothing of the card's
        return False
    if not (setting == "1" if setting else is_own_hardware) or not is_benchmarked(tuning.configs):
        return False
    if driver.torch_device() is None:
        return bool(tuning.tuner._do_bench)
    return not sys.modules["torch"].cuda.is_current_stream_capturing()
