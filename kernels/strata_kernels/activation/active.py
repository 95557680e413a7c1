"""What the calls of `activate` leave in force, and so what happens to whatever the wheels lack."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from strata_kernels.errors import DriverError, MissWarning, StrataError, log_detail
from strata_kernels.format.signature import BY_PATH, NotAValueError, reference_to
from strata_kernels.interop.thread_flags import ThreadFlag
from strata_kernels.interop.triton.launches import Interceptor
from strata_kernels.runtime import driver
from strata_kernels.runtime.cache import Cache, replayed_arch

if TYPE_CHECKING:
    from strata_kernels.format.recording import Line, RecordingWriter
    from strata_kernels.live.images import Live

# While it is set, launches are part of an autotuner's miss, which has been handled as a whole.
autotuners_miss = ThreadFlag()


class Active:
    def __init__(
        self,
        caches: tuple[Cache, ...],
        strict: tuple[Cache, ...],
        on_miss: str,
        recording: str | None,
        interceptor: Interceptor,
        live: Callable[[], "Live"],
    ) -> None:
        self.caches = caches
        self.strict = strict  # those of them whose own misses are errors
        self.on_miss = on_miss
        self.recording = recording
        self.interceptor = interceptor
        self.live = live
        self.ended: list[None] = []  # a launch can check a list's length in no time
        self._explained: set[str] = set()

    @property
    def may_compile(self) -> bool:
        return self.on_miss != "error"

    def is_strict_about(self, kernel: Any) -> bool:
        """A project's own kernels are those of the packages that its wheels' kernels come from."""
        if not self.strict:
            return False
        name = reference_to(kernel)
        return not self._strict_owners.isdisjoint({_owner(name), f"{BY_PATH}:{name.partition(':')[2]}"})

    def miss(
        self,
        error: StrataError,
        describe: Callable[[], "Line"],
        device: int | None,
        doing: str | None = "A kernel needs a live compile.",
        *,
        is_strict: bool = False,
    ) -> bool:
        """Whether it may be compiled. `doing` starts the warning, if there is to be one."""
        for observer in filter(None, (cache.observer for cache in self.caches)):
            observer.missed(error)
        log_detail(__name__, "A miss: %s", error)
        if self._writer:
            # The error already names what cannot be recorded, and with no GPU there is no arch to record for.
            with contextlib.suppress(NotAValueError, DriverError):
                arch = str(replayed_arch() or f"sm{driver.device(driver.device_ordinal(device)).number}")
                self._writer.append(describe(), arch)
        if self.on_miss == "warn" and doing and not is_strict and str(error) not in self._explained:
            self._explained.add(str(error))
            warnings.warn(f"{doing} {error}", MissWarning, stacklevel=2)
        return self.may_compile and not is_strict

    @functools.cached_property
    def _writer(self) -> "RecordingWriter | None":
        if not self.recording:
            return None
        from strata_kernels.format.recording import RecordingWriter

        return RecordingWriter(self.recording)

    @functools.cached_property
    def _strict_owners(self) -> set[str]:
        manifests = (manifest for cache in self.strict for manifest in cache.installed.manifests)
        return {_owner(kernel.function) for manifest in manifests for kernel in manifest.kernels()}


def _owner(function: str) -> str:
    """Its top-level package. A file that is loaded by path has none, so its function stands for itself."""
    return function if function.startswith(BY_PATH) else function.partition(":")[0].partition(".")[0]
