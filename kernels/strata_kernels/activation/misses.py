"""What happens when the active caches lack a launch."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from strata_kernels.activation import MissWarning
from strata_kernels.errors import StrataError
from strata_kernels.format.signature import NotAValueError, canonical
from strata_kernels.interop.capture import append_launch
from strata_kernels.runtime import driver, log_detail
from strata_kernels.runtime.cache import replayed_arch


class Misses:
    def __init__(self, policy: str, recording: str | None) -> None:
        self._policy, self._recording = policy, recording
        self._recorded: set[str] = set()
        self._explained: set[str] = set()

    def handle(self, error: StrataError, describe: Callable[[], dict[str, Any]], device: int) -> bool:
        """Whether Triton may compile the launch."""
        log_detail(__name__, "A miss: %s", error)
        if self._recording:
            arch = str(replayed_arch() or f"sm{driver.device(device).number}")
            with contextlib.suppress(NotAValueError):  # the error already names what cannot be recorded
                launch = describe()
                if (line := canonical([launch, arch])) not in self._recorded:
                    self._recorded.add(line)
                    append_launch(self._recording, launch, arch)
        if self._policy == "warn" and str(error) not in self._explained:
            self._explained.add(str(error))
            warnings.warn(f"Triton is compiling a kernel. {error}", MissWarning, stacklevel=2)
        return self._policy != "error"
