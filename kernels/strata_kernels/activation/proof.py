"""Whether a variant is what plain Triton would compile for a launch. Anything unproved is a miss."""

from typing import Any

from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import canonical, passed_objects
from strata_kernels.interop.device_queries import on_device
from strata_kernels.interop.identity import Identity, identify
from strata_kernels.interop.settings import Settings, relevant_settings, watch_settings
from strata_kernels.runtime import log_detail
from strata_kernels.runtime.selection import Selection


class Prover:
    """For one jitted function. What it has found holds while everything in `watched` is unchanged."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self.watched = kernel, watch_settings(kernel)
        # Each keeps the objects that its key holds the addresses of.
        self._identities: dict[tuple[Any, ...], tuple[Identity, list[Any]]] = {}
        self._ir_hashes: dict[tuple[Any, ...], str] = {}

    def why_not(self, selection: Selection, variant: Variant, bound: dict[str, Any], settings: Settings) -> str | None:
        passed, device = passed_objects(list(bound.values())), selection.device.ordinal
        key: tuple[Any, ...] = device, bool(variant.ir), *map(id, passed)
        if key not in self._identities:
            self._identities[key] = self._identify(variant, passed, device), passed
        identity = self._identities[key][0]
        unproved = variant.checked or identity.unproved
        if variant.ir and selection.fallback and identity.asks_arch:
            unproved = unproved or "it asks for the arch, and the wheel is another arch's"
        # Where the IR is compared, it shows the precision of products. Format 1 has that in its identity.
        has_dot = identity.has_dot and bool(variant.ir) and not unproved
        built, now = (relevant_settings(each, has_dot=has_dot) for each in (dict(variant.environment), settings))
        if changed := sorted(name for name in {*built, *now} if built.get(name) != now.get(name)):
            name = changed[0]
            return f"Triton's setting {name} is {now.get(name, 'unset')}, and {variant.kernel} was built with {built.get(name, 'it unset')}."

        wheel = f"{selection.manifest.project} {selection.manifest.version}"
        if not unproved:
            return None if identity.hash == variant.source else edited(variant.kernel, wheel)
        key += (canonical([variant.signature, variant.settings, settings]),)
        if key not in self._ir_hashes:
            log_detail(__name__, "Running Triton's front end on %s, since %s", variant.label, unproved)
            self._ir_hashes[key] = self._ir_hash(variant, bound, device)
        if self._ir_hashes[key] == variant.ir:
            return None
        return (
            f"Triton's front end gives other code for {variant.kernel} here than when {wheel} was built, by "
            f"{variant.compiler.partition(',')[0]}. They were compared because {unproved}. Build the wheels again, "
            "with this program's Triton and settings."
        )

    def _identify(self, variant: Variant, passed: list[Any], device: int) -> Identity:
        with on_device(device):
            if variant.ir:
                identity = identify(self._kernel, passed)
            else:
                from strata_kernels.interop.identity.format_1 import identify_as_format_1

                identity = identify_as_format_1(self._kernel, passed)
        self.watched += identity.watched
        return identity

    def _ir_hash(self, variant: Variant, bound: dict[str, Any], device: int) -> str:
        from strata_kernels.interop.front_end import globals_read_by, run_front_end

        names, settings = self._kernel.arg_names, variant.settings
        constants = {name: bound[name] for name in names if name not in variant.signature}
        options = {name: value for name, value in settings.items() if name not in names}
        with on_device(device):
            found = run_front_end(self._kernel, variant.signature, constants, options, bound)
        self.watched += globals_read_by([self._kernel, *passed_objects(list(bound.values()))])
        return found.hash


def edited(kernel: str, wheel: str) -> str:
    return (
        f"The source of {kernel} differs from what {wheel} was built from: its body, a helper that it calls, or a "
        "global constant that it reads. Build the wheels again."
    )
