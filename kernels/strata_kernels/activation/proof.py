"""Whether a variant is what plain Triton would compile for a launch. Anything unproved is a miss."""

from typing import Any

from strata_kernels.errors import log_detail
from strata_kernels.format.entries import OPTIONS, LaunchOptions, Variant, same
from strata_kernels.format.signature import Arguments, canonical, passed_objects
from strata_kernels.interop.device_queries import on_device
from strata_kernels.interop.triton.identity import Identity, Watched, identify
from strata_kernels.interop.triton.settings import Settings, relevant_settings, watch_settings
from strata_kernels.runtime.matching import Call
from strata_kernels.runtime.selection import Selection


class Prover:
    """For one jitted function. What it has found holds while everything in `watched` is unchanged.

    Triton's JIT reads everything afresh for each new specialisation, even what it never watches. So does this.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.watched = watch_settings(kernel)
        self._verdicts: dict[tuple[Any, ...], str | None] = {}
        # The passed objects are kept, because their addresses are in our keys and the dispatcher's.
        self._being_watched: dict[tuple[Any, ...], list[Any]] = {}

    def why_not(
        self, selection: Selection, variant: Variant, call: Call, options: LaunchOptions, settings: Settings
    ) -> str | None:
        for name in filter(OPTIONS.__contains__, call.kernel.parameters):
            wanted, built = getattr(options, name), getattr(variant.options, name)
            if variant.ir and not same(wanted, built):
                return (
                    f"The launch option {name} is {wanted}, and {variant.kernel} was built with {built}. Its "
                    f"parameter {name} sets that option only when it is passed by keyword."
                )
        passed = passed_objects(list(call.bound.values()))
        key: tuple[Any, ...] = selection.device.ordinal, variant.sha256, variant.source, variant.ir, *map(id, passed)
        key += (canonical([call.specs, call.meta, variant.environment, settings]),)
        if key not in self._verdicts:
            with on_device(selection.device.ordinal):
                self._verdicts[key] = self._judge(selection, variant, call.bound, passed, settings)
        return self._verdicts[key]

    def _judge(
        self, selection: Selection, variant: Variant, bound: Arguments, passed: list[Any], settings: Settings
    ) -> str | None:
        identity = self._identify(variant, passed)
        unproved = variant.checked or identity.unproved
        if variant.ir and selection.fallback and identity.asks_arch:
            unproved = unproved or "it asks for the arch, and the wheel is another arch's"
        # Where the IR is compared, it shows the precision of products. Format 1 has that in its identity.
        has_dot = identity.has_dot and bool(variant.ir) and not unproved
        built, now = (relevant_settings(each, has_dot=has_dot) for each in (dict(variant.environment), settings))
        if changed := sorted(name for name in {*built, *now} if built.get(name) != now.get(name)):
            name = changed[0]
            here = now.get(name, "unset")
            there = built.get(name, "it unset")
            return f"Triton's setting {name} is {here}, and {variant.kernel} was built with {there}."

        wheel = f"{selection.manifest.project} {selection.manifest.version}"
        if not unproved:
            return None if identity.hash == variant.source else edited(variant.kernel, wheel)
        log_detail(__name__, "Running Triton's front end on %s, since %s", variant.label, unproved)
        try:
            if self._ir_hash(variant, bound, passed) == variant.ir:
                return None
        except Exception as error:  # if the launch itself is at fault, Triton raises this again as it compiles the miss
            return f"Triton's front end now fails on {variant.label}: {type(error).__name__}: {error}"
        return (
            f"Triton's front end gives other code for {variant.kernel} here than when {wheel} was built, by "
            f"{variant.compiler.partition(',')[0]}. They were compared because {unproved}. Build the wheels again, "
            "with this program's Triton and settings."
        )

    def _identify(self, variant: Variant, passed: list[Any]) -> Identity:
        if variant.ir:
            identity = identify(self._kernel, passed)
        else:
            from strata_kernels.interop.triton.identity_of_format_1 import identify_as_format_1

            identity = identify_as_format_1(self._kernel, passed)
        self.watch(identity.hash, passed, identity.watched)
        return identity

    def _ir_hash(self, variant: Variant, bound: Arguments, passed: list[Any]) -> str:
        from strata_kernels.interop.triton.front_end import bind_source, globals_read_by

        constants = {name: bound[name] for name in self._kernel.arg_names if name not in variant.signature}
        found = bind_source(self._kernel, variant.signature, constants, variant.options, bound).make_ir()
        self.watch("Triton's own", passed, globals_read_by([self._kernel, *passed]))
        return found.hash

    def watch(self, name: str, passed: list[Any], watched: list[Watched]) -> None:
        """`name` stands for the list, so that it is added once."""
        if (key := (name, *map(id, passed))) not in self._being_watched:
            self._being_watched[key] = passed
            self.watched += watched


def edited(kernel: str, wheel: str) -> str:
    return (
        f"The source of {kernel} differs from what {wheel} was built from: its body, a helper that it calls, or a "
        "constant that it reads or closes over. Build the wheels again."
    )
