"""Which variant serves a call, and if none does, how the nearest one differs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

from strata_kernels.errors import LaunchError, MissError, UnsupportedError
from strata_kernels.format.entries import LAUNCH_SIZES, OPTIONS, KernelEntry, LeftOut, Variant, same, show, show_values
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import (
    Arguments,
    Constants,
    NotAValueError,
    Spec,
    accepts,
    arg_types,
    encode_constant,
    leaves,
    spec_of,
    without_hints,
)

_CALL_OPTIONS = ("config", *OPTIONS, *LAUNCH_SIZES)


class Call:
    """A launch's arguments by name, split into `values` and `meta` (constants and options, encoded)."""

    def __init__(self, kernel: KernelEntry, bound: Arguments) -> None:
        self.kernel = kernel
        self.bound = bound
        self.values: Arguments = {}
        self.specs: list[Spec] = []
        self.meta = {name: kernel.defaults[name] for name in kernel.selectors if name in kernel.defaults}
        self.forced: Constants = {}
        self.sizes: dict[str, Any] = {}  # of a CUDA kernel's launch, which choose no variant
        for name, value in bound.items():
            try:
                if name in kernel.parameters and name not in kernel.constexprs:
                    self.values[name] = value
                    self.specs.append(spec_of(value))
                elif name in kernel.constexprs:
                    self.meta[name] = encode_constant(value)
                elif name == "config":
                    self.forced = {key: encode_constant(item) for key, item in (value or {}).items()}
                elif name in LAUNCH_SIZES:
                    self.sizes[name] = value
                elif value is not None or name == "maxnreg":  # for the others, None means the default
                    self.meta[name] = encode_constant(value)
            except NotAValueError as error:
                raise MissError(
                    f"{kernel.name}: {name} is {error}. Pass a tensor, a Python number, a string, None or a tuple."
                ) from None
        wanted = [name for name in kernel.parameters if name in kernel.selectors or name not in kernel.constexprs]
        if absent := [name for name in wanted if name not in self.values and name not in self.meta]:
            raise LaunchError(f"{kernel.name} needs a value for {', '.join(absent)}.")

    def suits(self, variant: Variant | LeftOut) -> bool:
        return not any(self.differences(variant))

    def is_own(self, variant: Variant) -> bool:
        """Whether it was built for this call's values even of the constants that the kernel never reads."""
        return all(same(self.meta[name], variant.constants.get(name)) for name in self.kernel.unread)

    def adopted(self, variant: Variant) -> Variant:
        """With this call's values for the constants that the kernel never reads. Its grid or its caller may."""
        own = {name: self.meta[name] for name in self.kernel.unread}
        return variant._replace(constants=variant.constants | own) if own else variant

    def differences(self, variant: Variant | LeftOut) -> Iterator[str]:
        if isinstance(variant, Variant):
            built = variant.meta
            given = [*self.kernel.selecting(self.meta).items(), *self.forced.items()]
        else:
            built = variant.constants
            given = [item for item in self.kernel.selecting(self.meta).items() if item[0] in variant.constants]
        for name, value in given:
            if name not in built or not same(value, built[name]):
                yield f"{name} is {show(value)}, and it was built with {show(built[name]) if name in built else 'none'}"
        for name, value in self.values.items():
            if not accepts(variant.signature[name], value, typed=name not in self.kernel.untyped):
                text = f"{name} is {_show_value(value)}, and it was built for {_show_spec(variant.signature[name])}"
                by_type = accepts(variant.signature[name], value)
                yield text + (f" where Triton takes it as {show(without_hints(spec_of(value)))}" if by_type else "")


def matching_variants(manifest: Manifest, call: Call) -> list[Variant]:
    """Every variant that is right for the call, the most specialised first."""
    found = [variant for variant in manifest.group(call.kernel, call.meta) if call.suits(variant)]
    if not found and any(map(_is_plain_enum, leaves(list(call.bound.values())))):
        # strata.toml and the first format of recordings give such a member as its value.
        return matching_variants(manifest, Call(call.kernel, {name: _plain(each) for name, each in call.bound.items()}))
    # What was built for the call's own values comes first, since its config may have been chosen for them.
    found.sort(key=lambda variant: (not call.is_own(variant), generality(variant), not variant.tuned_for))
    return list(map(call.adopted, found))


def _is_plain_enum(value: object) -> bool:
    return isinstance(value, enum.Enum) and isinstance(value, int | float | str)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list) and any(map(_is_plain_enum, leaves(value))):
        return tuple(map(_plain, value))
    return value.value if _is_plain_enum(value) else value


def choose_variant(
    manifest: Manifest,
    call: Call,
    why_not: Callable[[Variant], str | None] = lambda variant: None,
    matching: list[Variant] | None = None,
) -> Variant:
    """The best variant that `why_not` has nothing against. Raises MissError, with the cause, if there is none."""
    matching = matching_variants(manifest, call) if matching is None else matching
    for variant in matching:
        if not why_not(variant):
            return variant
    if matching:
        raise UnsupportedError(f"{matching[0].label} from the {manifest.cell} wheel cannot run: {why_not(matching[0])}")
    raise _miss(manifest, call)


def generality(variant: Variant) -> tuple[int, int]:
    """Least for the variant with the most hints and the narrowest integers."""
    types = arg_types(variant.signature)
    return -sum(bool(each.hint) for each in types), sum(each.base in ("i64", "u64") for each in types)


def _miss(manifest: Manifest, call: Call) -> MissError:
    name = call.kernel.name
    arch = manifest.cell.arch
    if call.kernel.left_out:
        return UnsupportedError(f"{name} is not built for {arch}: {call.kernel.left_out}")
    for absent in manifest.left_out(name):
        if call.suits(absent):
            return UnsupportedError(f"{absent.label} is not built for {arch}: {absent.reason}")
    where = f"the {manifest.cell} wheel of {manifest.project}"
    variants = manifest.variants(name)
    if not variants:
        return UnsupportedError(f"{name} has no variant in {where}: all were left out.")
    nearest = min(variants, key=lambda variant: (len([*call.differences(variant)]), not variant.general))
    differences = "; ".join(call.differences(nearest))
    if call.forced:
        return MissError(
            f"{name} has no variant with the config ({show_values(call.forced)}) in {where}. The nearest is "
            f"{nearest.label} with ({show_values(nearest.config)}): {differences}. Leave config= out, or give that one."
        )
    return MissError(
        f"{name} has no variant for these arguments in {where}. The nearest is {nearest.label}: {differences}. "
        "Change the call, or add this variant to the project and build again."
    )


def _show_value(value: Any) -> str:
    spec = spec_of(value)
    if isinstance(spec, str) and spec.is_pointer:
        offset = value.data_ptr() % 16
        return f"a tensor of {spec.element}" + (f" that is {offset} bytes off alignment" if offset else "")
    return repr(value) if isinstance(value, int | float | None) else show(spec)


def _show_spec(spec: Spec) -> str:
    if not isinstance(spec, str):
        return show(spec)
    if spec.is_pointer:
        return f"a tensor of {spec.element}" + (" aligned to 16 bytes" if spec.hint else "")
    return spec.base + {"": "", "1": " equal to 1", "16": " divisible by 16"}[spec.hint]


def dispatch_slots(kernel: KernelEntry) -> tuple[tuple[str, ...], tuple[bool, ...]]:
    """The names that a call may give, the kernel's own first, and which of them count by value."""
    names = (*kernel.parameters, *(name for name in _CALL_OPTIONS if name not in kernel.parameters))
    return names, tuple(name in kernel.constexprs or name not in kernel.parameters for name in names)
