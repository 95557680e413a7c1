"""Serves torch.compile: its graphs and kernels from the wheels, and the kernels that they lack by live compiles."""

import functools
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.activation.active import Active
from strata_kernels.activation.autotuning import Held, rank_of
from strata_kernels.activation.serving import ServedKernel
from strata_kernels.errors import CacheError, MissError, StrataError, log_detail
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.inductor.hooks import InductorHooks, for_real_gpu, keep_our_driver, torch_release
from strata_kernels.interop.patches import Patches, is_supported
from strata_kernels.interop.triton.compiles import own_compiler
from strata_kernels.runtime import driver
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.observers import Trial


def holds_compiled(active: Active) -> bool:
    return any(manifest.inductor("torch") for cache in active.caches for manifest in cache.installed.manifests)


class CompiledServer(InductorHooks):
    def __init__(self, active: Callable[[], Active], replayed: Device | None) -> None:
        self._active = active
        self._replayed = replayed
        self._has_kernels = self._has_graphs = False

    def meet(self, patches: Patches, *, insists: bool) -> None:
        """Changes no more of torch.compile than the active wheels and live compiles need.

        Unless it `insists`, a torch that we don't know is left alone, and is no error.
        """
        keep_our_driver(patches)
        if not (insists or is_supported(sys.modules["torch"])):
            return
        needs_graphs = bool(self._replayed) or holds_compiled(self._active())
        needs_kernels = needs_graphs or (self._active().may_compile and is_supported(sys.modules["torch"]))
        if needs_kernels and not self._has_kernels:
            self._has_kernels = True
            self.take_kernels(patches)
        if needs_graphs and not self._has_graphs:
            self._has_graphs = True
            self.take_graphs(patches, self._replayed)

    def _manifests(self) -> Iterator[Manifest]:
        for cache in self._active().caches:
            try:
                yield cache.selection().manifest
            except CacheError:
                continue  # each kernel's miss says so

    def card(self) -> Device:
        """Inductor's code depends on the SM count, so every card of an arch gets the code of one that was recorded."""
        own = self._replayed or driver.device(driver.device_ordinal())
        recorded = [
            Device.typical(manifest.cell.arch, int(sm_count))._replace(name=name)
            for manifest in self._manifests()
            for name, _, sm_count in (row.name.rpartition("/") for row in manifest.inductor("card"))
        ]
        return min(recorded, key=lambda card: (abs(card.sm_count - own.sm_count), card.name != own.name), default=own)

    def graphs(self, key: str) -> Iterator[bytes]:
        """The entries of releases before 0.3.0 are of other kinds. They have no proof, and are never read."""
        found = [(manifest, row) for manifest in self._manifests() for row in manifest.inductor("graph", key)]
        log_detail(__name__, "The wheels hold %d entries for the graph %s", len(found), key)
        return (zlib.decompress(manifest.read(row.file, row.sha256)) for manifest, row in found)

    def saw_unproved(self, reason: str) -> None:
        log_detail(__name__, "Inductor generates a graph's code, because %s", reason)

    def precompile(self, autotuner: Any, compile_as_usual: Callable[[], None]) -> Callable[[], None] | None:
        active = self._active()
        device = autotuner.device_props.index or 0
        if holds_compiled(active) and self._serve(autotuner, active, device):
            return None

        def compile_plainly() -> None:
            with for_real_gpu(autotuner), own_compiler.set():
                compile_as_usual()

        if not active.may_compile:
            return compile_plainly
        from strata_kernels.live.inductor import start_kernel

        return start_kernel(active.live(), autotuner, device, compile_as_usual) or compile_plainly

    def _serve(self, autotuner: Any, active: Active, device: int) -> bool:
        """False for a miss that may be compiled."""
        from strata_kernels.interop.inductor.kernels import describe_kernel

        served = ServedKernel(autotuner.fn, active)
        try:
            self._check_release()
            _prepare(autotuner, served, _held(autotuner, served, device))
        except (MissError, CacheError) as error:
            if not active.miss(error, lambda: describe_kernel(autotuner), device):
                raise
            return False
        return True

    def _check_release(self) -> None:
        built = {row.name: manifest for manifest in self._manifests() for row in manifest.inductor("torch")}
        if built and torch_release() not in built:
            release, manifest = next(iter(built.items()))
            raise MissError(
                f"The torch.compile kernels of {manifest.project} were made by torch {release}, and this is torch "
                f"{torch_release()}. Install that release, or record and build again with this one."
            )


def _held(autotuner: Any, served: ServedKernel, device: int) -> list[Held]:
    """The best first."""
    from strata_kernels.interop.inductor.kernels import specialise

    try:
        wanted = specialise(autotuner)
    except NotAValueError as error:
        raise MissError(f"torch.compile's kernel {served.kernel.__name__} cannot be served: {error}.") from None
    held: list[Held] = []
    errors: list[StrataError] = []
    for each in wanted:
        try:
            held += [Held(each.config, found) for found in served.find(each.bound, device, signature=each.signature)]
        except MissError as error:
            errors.append(error)
    if not held:
        raise min(errors, key=lambda error: len(str(error)))
    return sorted(held, key=lambda each: rank_of(each, {}))


def _prepare(autotuner: Any, served: ServedKernel, held: list[Held]) -> None:
    from strata_kernels.interop.inductor.kernels import launch_through

    def launcher(each: Held) -> Any:
        return launch_through(autotuner, each.config, served.handle(each.cache, each.selection, each.variant))

    best = held[0]
    chosen = launcher(held[0])

    def choose(*args: Any, **kwargs: Any) -> None:
        if best.cache.on_choice:
            stream = driver.current_stream(best.selection.device.ordinal)
            trials = [Trial(each.variant, functools.partial(launcher(each), *args, stream=stream)) for each in held]
            best.cache.on_choice(best.selection, {}, trials, list(args))
        autotuner.reset_to_zero_args(*args, **kwargs)  # as after Inductor's own benchmarks
        autotuner.launchers = [chosen]

    # With more than one launcher, the first launch asks for the choice.
    autotuner.launchers = [chosen] * min(2, len(autotuner.configs))
    autotuner.autotune_to_one_config = choose
