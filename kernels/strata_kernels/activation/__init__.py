"""Serves unchanged `kernel[grid](...)` calls from installed caches."""

import os
from typing import Any

import strata_kernels
from strata_kernels.activation.misses import POLICIES, MissWarning
from strata_kernels.errors import CacheError, StrataError
from strata_kernels.interop.device_queries import Card, answer_as
from strata_kernels.interop.import_hooks import when_imported

__all__ = ["MissWarning", "activate"]


def activate(project: str, on_miss: str = "warn", *, record_misses: str | os.PathLike[str] | None = None) -> None:
    """From now on, Triton launches come from this project's wheels. Call it before the kernels' modules are imported.

    A launch that the wheels lack is compiled as usual ("compile"), compiled with a warning ("warn"), or refused
    ("error"). With `record_misses`, it is also appended to that recording. Several projects may be active; the last
    call's policy holds.
    """
    if on_miss not in POLICIES:
        raise StrataError(f"on_miss is {on_miss!r}. Choose one of: {', '.join(POLICIES)}.")
    cache = strata_kernels.load(project)
    from strata_kernels.activation import serving

    if on_miss == "error" and not (cache.installed.manifests or cache.installed.unreadable):
        raise CacheError(f'No wheel of {project} is installed. Run: pip install "{project}[sm75]", with your arch.')
    if not serving.ACTIVE.caches:
        answer_as(_replayed_card())
        when_imported("triton", _intercept)
    serving.ACTIVE.add(cache, on_miss, os.path.abspath(record_misses) if record_misses else None)


def _replayed_card() -> Card | None:
    from strata_kernels.runtime.cache import replayed_arch

    sm_count = os.environ.get("STRATA_KERNELS_SM_COUNT") or "0"
    if not sm_count.isdecimal():
        raise StrataError(f"STRATA_KERNELS_SM_COUNT is {sm_count!r}. Give a whole number, or unset it.")
    arch = replayed_arch()
    return Card.typical(arch, int(sm_count)) if arch else None


def _intercept(triton: Any) -> None:
    from strata_kernels.activation import autotuning, serving

    serving.intercept(triton.JITFunction)
    autotuning.intercept(triton.runtime.Autotuner)
