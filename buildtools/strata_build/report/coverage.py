"""Which of a recording's launches a wheel serves, and why it misses the rest."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strata_build.project.toml_text import toml_value
from strata_kernels.format.entries import OPTIONS, KernelEntry, LeftOut, Variant, same, show
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.recording import Launch
from strata_kernels.format.signature import ArgType, Constants, Signature, Spec, canonical
from strata_kernels.interop.triton.settings import DOT_PRECISION

_NOT_HELD = "the wheel has no such kernel. Add it to the workload"
_MADE = "it is made at run time, so only a launch can tell which kernel it is"


@dataclass(frozen=True)
class Miss:
    """How a launch differs from the variant that is nearest to it."""

    function: str
    values: Constants = field(default_factory=dict)  # the launch's constants and options that differ
    dtypes: dict[str, str] = field(default_factory=dict)  # from the variant's to the launch's
    others: tuple[str, ...] = ()  # causes that no [[widen]] can cure
    every_value: Constants = field(default_factory=dict)

    @property
    def causes(self) -> list[str]:
        return [*self.values, *(f"tensors of {each}" for each in dict.fromkeys(self.dtypes.values())), *self.others]


@dataclass(frozen=True)
class Cause:
    function: str
    cause: str
    misses: int  # a launch that has several causes counts for each
    values: list[str]


@dataclass(frozen=True)
class Coverage:
    cell: str
    launches: int  # distinct ones
    served: int
    causes: list[Cause]  # the costliest first
    widen: str  # TOML


def coverage_of(manifest: Manifest, launches: list[Launch]) -> Coverage:
    """It takes the kernels' sources to be those that were built, since a recording does not hold them."""
    variants_of = functools.cache(manifest.variants)
    misses = [miss for launch in launches if (miss := _why_missed(manifest, variants_of, launch))]
    by_cause: defaultdict[tuple[str, str], list[Miss]] = defaultdict(list)
    by_function: defaultdict[str, list[Miss]] = defaultdict(list)
    for miss in misses:
        by_function[miss.function].append(miss)
        for cause in miss.causes:
            by_cause[miss.function, cause].append(miss)
    causes = [
        Cause(
            function,
            cause,
            len(own),
            [*dict.fromkeys(show(each.values[cause]) for each in own if cause in each.values)],
        )
        for (function, cause), own in by_cause.items()
    ]
    causes.sort(key=lambda each: -each.misses)
    tables = [table for own in by_function.values() for table in _tables(own)]
    return Coverage(manifest.cell.name, len(launches), len(launches) - len(misses), causes, "\n".join(tables))


def _why_missed(manifest: Manifest, variants_of: Callable[[str], list[Variant]], launch: Launch) -> Miss | None:
    entries = [
        entry
        for entry in manifest.kernels_of(launch.function)
        if {*launch.signature} == {*entry.parameters} - {*entry.constexprs} or entry.left_out
    ]
    if not entries:
        return Miss(launch.function, others=(_NOT_HELD,))
    nearest = []
    reasons = [entry.left_out for entry in entries if entry.left_out]
    for entry in entries:
        for config, signature in launch.candidates():
            wanted = entry.selecting(OPTIONS | launch.constants | config)
            nearest += [_difference(launch, wanted, signature, each) for each in variants_of(entry.name)]
            reasons += [each.reason for each in manifest.left_out(entry.name) if _is_of(each, entry, launch)]
    if any(not miss.causes for miss in nearest):
        return Miss(launch.function, others=(_MADE,)) if _may_be_another(launch) else None
    if reasons or not nearest:
        return Miss(launch.function, others=(f"it is left out: {next(iter(reasons), 'all its variants are')}",))
    return min(nearest, key=lambda miss: (len(miss.others), len(miss.causes)))


def _may_be_another(launch: Launch) -> bool:
    """Generated kernels and closures share their names."""
    return any(recipe.keys() & {"source", "closure"} for recipe in launch.made.values())


def _is_of(absent: LeftOut, entry: KernelEntry, launch: Launch) -> bool:
    has_values = canonical(entry.selecting(absent.constants)) == canonical(entry.selecting(launch.constants))
    return has_values and absent.signature == launch.signature


def _difference(launch: Launch, wanted: Constants, signature: Signature, variant: Variant) -> Miss:
    built = variant.meta
    dtypes = {}
    others = []
    for name, spec in signature.items():
        for held, given in _unlike_leaves(variant.signature[name], spec):
            if isinstance(held, ArgType) and isinstance(given, ArgType) and _differs_in_dtype_alone(held, given):
                dtypes[held.element] = given.element
            else:
                others.append(f"{name} is {show(given)}, and it was built for {show(held)}. Record such a launch")
    values = {name: value for name, value in wanted.items() if name not in built or not same(value, built[name])}
    there = dict(variant.environment)
    # A kernel with no products is built without that setting.
    here = {name: value for name, value in (launch.settings or {}).items() if name != DOT_PRECISION or name in there}
    if launch.settings is not None:
        others += [f"Triton's setting {name}" for name in sorted({*here, *there}) if here.get(name) != there.get(name)]
    if tuned := [name for name in values if name not in launch.constants and len(launch.configs) > 1]:
        values = {name: value for name, value in values.items() if name not in tuned}
        others.append("the wheel has none of its autotuner's configs. Record such a launch")
    return Miss(launch.function, values, dtypes, tuple(others), wanted)


def _unlike_leaves(built: Spec, given: Spec) -> Iterator[tuple[Spec, Spec]]:
    """An image that was built without a hint takes any value of its type."""
    if isinstance(built, dict) and isinstance(given, dict) and built.get("namedtuple", 0) == given.get("namedtuple"):
        built, given = built["items"], given["items"]
    if isinstance(built, list) and isinstance(given, list) and len(built) == len(given):
        for pair in zip(built, given, strict=True):
            yield from _unlike_leaves(*pair)
    elif canonical(built) != canonical(given) and not (isinstance(given, ArgType) and built == given.base):
        yield built, given


def _differs_in_dtype_alone(built: ArgType, given: ArgType) -> bool:
    retyped = ArgType(built.replace(built.element, given.element, 1))
    return bool(built.is_pointer or built.block) and retyped in (given, given.base)


def _tables(misses: list[Miss]) -> Iterator[str]:
    """For one kernel. Values that changed together are one row, which builds less than their product would."""
    curable = [miss for miss in misses if not miss.others and all(map(_is_writable, miss.values.values()))]
    lines = []
    dtypes = sorted({pair for miss in curable for pair in miss.dtypes.items()})
    if dtypes:
        types = {old: [new for other, new in dtypes if other == old] for old, _ in dtypes}
        lines.append(f"types = {toml_value(types)}")
    # A constant that names a dtype follows `types`.
    names = dict.fromkeys(
        name for miss in curable for name, value in miss.values.items() if not (miss.dtypes and _is_dtype(value))
    )
    if names:
        rows = dict.fromkeys(toml_value({name: _written(miss.every_value[name]) for name in names}) for miss in curable)
        lines += ["rows = [", *(f"  {row}," for row in rows), "]"]
    if lines:
        yield "\n".join(["[[widen]]", f"function = {toml_value(misses[0].function)}", *lines, ""])


def _is_dtype(value: Any) -> bool:
    return isinstance(value, dict) and "dtype" in value


def _is_writable(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_writable, value))
    return not isinstance(value, dict) or value.keys() <= {"dtype", "function", "enum", "float"}


def _written(value: Any) -> Any:
    """A recorded constant as the settings spell it."""
    if isinstance(value, list):
        return list(map(_written, value))
    if isinstance(value, dict) and "float" in value:
        return float(value["float"])
    return {"none": True} if value is None else value


def describe(coverage: Coverage) -> Iterator[str]:
    share = coverage.served / coverage.launches
    yield f"{coverage.cell}: {coverage.served} of {coverage.launches} distinct launches are served ({share:.0%})."
    if coverage.causes:
        yield "Misses, by cause:"
    for each in coverage.causes:
        more = ", ..." if len(each.values) > 8 else ""
        values = f" = {', '.join(each.values[:8])}{more}" if each.values else ""
        yield f"{each.misses:>6}  {each.function}: {each.cause}{values}"
    if coverage.widen:
        yield "\nTo build the missing values, add this. In pyproject.toml, write [[tool.strata.widen]].\n"
        yield coverage.widen
