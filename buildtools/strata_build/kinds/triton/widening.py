"""The launches that [[widen]] adds to those that were recorded."""

import fnmatch
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from strata_build.project import Project
from strata_build.project.fields import combinations, count_combinations
from strata_build.project.model import MAX_VARIANTS
from strata_build.project.text import suggestion
from strata_build.project.widenings import Widening
from strata_kernels.format.entries import OPTIONS, same, show
from strata_kernels.format.recording import Launch, RecordedConfig
from strata_kernels.format.signature import ELEMENTS, ArgType, Constants, canonical
from strata_matrix import Arch

_MOST_LAUNCHES = MAX_VARIANTS // 2  # each has a general variant too


class Widened(NamedTuple):
    launches: list[Launch]  # the added ones alone
    warnings: list[str]


def widen(project: Project, arch: Arch, recorded: list[Launch], functions: set[str]) -> Widened:
    """Each table also widens what those before it added. `functions` are those recorded for any arch."""
    every = {launch.merge_key: launch for launch in recorded}
    known = len(every)
    warnings: list[str] = []
    for table in project.widenings:
        _check_functions(project, table, functions)
        chosen = [each for each in every.values() if _applies(table, each)]
        if not chosen or (table.archs and arch not in table.archs):
            continue
        _check_names(project, table, chosen)
        _check_count(project, table, chosen)
        warnings += _disagreements(project, table, [each for each in recorded if _applies(table, each)])
        for launch in chosen:
            for added in _from_one(project, table, launch):
                every.setdefault(added.merge_key, added)
    return Widened(list(every.values())[known:], list(dict.fromkeys(warnings)))


def _applies(table: Widening, launch: Launch) -> bool:
    """torch.compile writes another kernel for other sizes, and would never ask for this one."""
    return not launch.torch and any(fnmatch.fnmatchcase(launch.function, pattern) for pattern in table.functions)


def _check_functions(project: Project, table: Widening, functions: set[str]) -> None:
    for pattern in table.functions:
        if not any(fnmatch.fnmatchcase(function, pattern) for function in functions):
            hint = suggestion(pattern, sorted(functions))
            raise project.error(f"{table.key}.function", f"no recorded kernel is named {pattern}. {hint}")


def _check_names(project: Project, table: Widening, launches: list[Launch]) -> None:
    """With several kernels, each takes the names that it has."""
    known = {*OPTIONS, *(name for launch in launches for name in launch.constants)}
    tuned = {name for launch in launches for config in launch.configs for name in config.values}
    passed = {name for launch in launches for name in launch.signature}
    read = {name for formula in table.follow.values() for name in formula.names}
    for name in sorted({*table.names, *read} - known):
        if name in tuned:
            raise project.error(table.key, f"an autotuner chooses {name}, so no caller gives it. Take it out.")
        if name in passed:
            raise project.error(table.key, f"{name} is no constexpr, so all its values are served. Take it out.")
        raise project.error(table.key, f"its kernels have no constant {name}. {suggestion(name, sorted(known))}")
    for old in table.types:
        if all(_retyped(launch, {old: ""}) == launch for launch in launches):
            raise project.error(
                f"{table.key}.types.{old}", "no recorded launch has this dtype. Name one that they have."
            )


def _dtype_choices(table: Widening) -> dict[str, list[str]]:
    return {old: [old, *new] for old, new in table.types.items()}


def _check_count(project: Project, table: Widening, launches: list[Launch]) -> None:
    types = count_combinations(_dtype_choices(table))
    kept = {canonical([each.function, each.signature, _others(each.constants, table)]) for each in launches}
    count = len(kept) * count_combinations(table.constants) * max(1, len(table.rows)) * types
    if count > _MOST_LAUNCHES:
        raise project.error(
            table.key, f"it makes {count:,} launches, and the limit is {_MOST_LAUNCHES:,}. List fewer values."
        )


def _others(constants: Constants, table: Widening) -> Constants:
    names = table.names
    return {name: value for name, value in constants.items() if name not in names}


def _disagreements(project: Project, table: Widening, recorded: list[Launch]) -> Iterator[str]:
    """A formula that the recording contradicts would build variants that the program never asks for."""
    for launch in recorded:
        values = _values(launch)
        for name, value in _followed(project, table, launch, {}).items():
            if not same(value, values[name]):
                yield (
                    f"{table.key}.follow.{name} gives {show(value)} where {launch.function} was recorded with "
                    f"{show(values[name])}, so its variants may never be used. Make it say what the host code does."
                )
                break


def _from_one(project: Project, table: Widening, launch: Launch) -> Iterator[Launch]:
    own = _values(launch)
    dtypes = list(combinations(_dtype_choices(table)))
    for row, listed in itertools.product(table.rows or ({},), combinations(table.constants)):
        changes = {name: value for name, value in (row | listed).items() if name in own}
        changed = _with_values(launch, changes | _followed(project, table, launch, changes))
        yield from (_retyped(changed, mapping) for mapping in dtypes)


def _values(launch: Launch) -> Constants:
    options = {name: launch.configs[0].values.get(name, default) for name, default in OPTIONS.items()}
    return options | launch.constants


def _followed(project: Project, table: Widening, launch: Launch, changes: Constants) -> Constants:
    values = _values(launch) | changes
    followed: Constants = {}
    for name, formula in table.follow.items():
        if values.keys() >= {name, *formula.names}:
            try:
                followed[name] = formula.value_for(values | followed)
            except ValueError as error:
                raise project.error(f"{table.key}.follow.{name}", f"{error}. Correct the formula.") from None
    return followed


def _with_values(launch: Launch, changes: Constants) -> Launch:
    options = {name: value for name, value in changes.items() if name not in launch.constants}

    def with_options(config: RecordedConfig) -> RecordedConfig:
        """A recording leaves out an option at its default, and equal launches must look alike."""
        values = config.values | options
        kept = {name: value for name, value in values.items() if name not in options or not same(value, OPTIONS[name])}
        return replace(config, values=kept)

    return replace(
        launch,
        constants={name: changes.get(name, value) for name, value in launch.constants.items()},
        key={name: changes.get(name, value) for name, value in launch.key.items()},
        configs=tuple(map(with_options, launch.configs)),
    )


def _retyped(launch: Launch, dtypes: dict[str, str]) -> Launch:
    """Its tensors, its descriptors and the constants that name a dtype."""
    elements = {ELEMENTS.get(old, old): ELEMENTS.get(new, new) for old, new in dtypes.items()}

    def changed(item: Any) -> Any:
        if isinstance(item, ArgType) and (item.is_pointer or item.block):
            return ArgType(item.replace(item.element, elements.get(item.element, item.element), 1))
        if isinstance(item, list):
            return list(map(changed, item))
        if isinstance(item, dict) and item.keys() == {"dtype"} and isinstance(item["dtype"], str):
            return {"dtype": dtypes.get(item["dtype"], item["dtype"])}
        return {name: changed(each) for name, each in item.items()} if isinstance(item, dict) else item

    configs = tuple(RecordedConfig(changed(each.values), changed(each.types)) for each in launch.configs)
    return replace(launch, signature=changed(launch.signature), constants=changed(launch.constants), configs=configs)
