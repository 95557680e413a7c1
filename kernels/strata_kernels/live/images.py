"""Gives the image of what is wanted: from the local cache, which needs no compiler, or else by compiling it."""

import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import canonical
from strata_kernels.interop.patches import release_of
from strata_kernels.live.entries import LiveImage, Outcome, Refusal, outcome_in
from strata_kernels.live.installation import Installation, why_no_live_compiles
from strata_kernels.live.wanted import LeftToTritonError, Wanted
from strata_kernels.runtime import driver
from strata_kernels.runtime.loading import load_function, make_launcher
from strata_kernels.runtime.local_cache import user_cache
from strata_kernels.runtime.selection import Selection
from strata_matrix import Arch, Target, arch_for

if TYPE_CHECKING:
    from concurrent.futures import Future

    from strata_kernels.live.compiling import Compiling
    from strata_kernels.runtime.launchers import Launcher
    from strata_kernels.runtime.observers import LaunchObserver

observers: list["LaunchObserver"] = []  # each comes between every live image and its launches


class Live:
    """The live compiles of a process, for each GPU's own arch or for the one that is replayed."""

    def __init__(self, replayed: Arch | None) -> None:
        self._replayed = replayed
        self.cache = user_cache()
        self._found: dict[str, LiveImage] = {}
        self._compiling: dict[int, Compiling] = {}

    @functools.cached_property
    def installation(self) -> Installation:
        return Installation.read()

    @property
    def compiling(self) -> "Compiling":
        """A forked process has neither its parent's threads nor its helpers."""
        if os.getpid() not in self._compiling:
            from strata_kernels.live.compiling import Compiling

            self._compiling.setdefault(os.getpid(), Compiling(self.cache, self.installation))
        return self._compiling[os.getpid()]

    def arch_on(self, device: int) -> Arch:
        """Raises LeftToTritonError."""
        if reason := why_no_live_compiles(release_of(sys.modules["triton"])):
            raise LeftToTritonError(reason)
        gpu = driver.device(device)
        if not (arch := self._replayed or arch_for(gpu.number)):
            raise LeftToTritonError(f"sm{gpu.number} is not an arch that this strata-kernels knows")
        if reason := Target.parse(arch.triton_target).why_not(gpu.number, ptx=True):
            raise LeftToTritonError(reason)
        return arch

    def key(self, kind: str, device: int, *facts: Any) -> str:
        """The driver's major decides which ptxas may be used."""
        machine = self.arch_on(device).number, driver.device(device).number, driver.driver_version().major
        text = canonical([self.installation.fingerprint, machine, facts])
        return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"

    def image_key(self, wanted: Wanted, without: str) -> str:
        return self.key("image", wanted.device, wanted.proof, without)

    def has(self, wanted: Wanted) -> bool:
        return self.cache.touch(self.image_key(wanted, ""))

    def image(self, wanted: Wanted, without: str = "") -> LiveImage:
        """Raises Triton's own errors, LeftToTritonError, or an UnsupportedError that explains a refusal."""
        outcome = self.outcome(wanted, without)
        if isinstance(outcome, Refusal):
            from strata_kernels.live.refusals import error_for

            raise error_for(self, wanted, without, outcome)
        return outcome

    def outcome(self, wanted: Wanted, without: str = "") -> Outcome:
        outcome = self._outcome(wanted, without)
        if isinstance(outcome, Refusal):
            return outcome
        # It may have been compiled for other values of constants that the kernel never reads, and its grid does.
        return outcome._replace(variant=outcome.variant._replace(constants=wanted.constants))

    def _outcome(self, wanted: Wanted, without: str) -> Outcome:
        key = self.image_key(wanted, without)
        if key in self._found:
            return self._found[key]
        if entry := self.cache.get(key):
            outcome = outcome_in(entry)
        else:
            from strata_kernels.live.progress import wait_for

            future = self.start(wanted, without)
            wait_for([future], f"{wanted.kernel.__name__} for {self.arch_on(wanted.device)}")
            outcome = future.result()
        if isinstance(outcome, Refusal) and outcome.by_launcher:
            raise LeftToTritonError(f"it {outcome.reason}")
        if isinstance(outcome, LiveImage):
            self._found[key] = outcome
        return outcome

    def start(
        self, wanted: Wanted, without: str = "", is_needless: Callable[[], bool] | None = None
    ) -> "Future[Outcome]":
        """Runs the front end, and leaves the rest to helpers. `is_needless` is for a config that has rivals."""
        key = self.image_key(wanted, without)
        return self.compiling.start(key, wanted, self.arch_on(wanted.device), without, is_needless)

    def selection(self, image: LiveImage, device: int) -> Selection:
        gpu = driver.device(device)
        return Selection(image.manifest, gpu, driver.driver_version(), image.manifest.cell.arch.number != gpu.number)

    def load(self, image: LiveImage, device: int, kernel: Any) -> tuple[Selection, "Launcher"]:
        selection = self.selection(image, device)
        variant = image.variant
        _call_hook("kernel_load_start_hook", None, variant)
        launcher = make_launcher(selection, variant)
        _call_hook("kernel_load_end_hook", load_function(selection, variant)[1], variant)
        for observer in observers:
            launcher = observer.served(selection, variant, launcher, kernel)
        return selection, launcher


def _call_hook(name: str, function: int | None, variant: Variant) -> None:
    """Profilers set these. A live image has no module of Triton's, and no files."""
    if hook := getattr(sys.modules["triton.knobs"].runtime, name):
        hook(None, function, variant.entry, {}, variant.sha256)
