"""The values that several tables of a project's settings have, and how each is read."""

import importlib.util
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata_build.errors import InputError
from strata_build.project.files import key_prefix
from strata_build.project.text import suggestion
from strata_build.project.types import dtype_name
from strata_kernels.format.entries import same, show
from strata_kernels.format.signature import Constants, Json, canonical
from strata_matrix import LOCKED_TRITONS, Arch, Platform, parse_archs
from strata_matrix.arch_list import parse_platforms

Choices = dict[str, list[Any]]


def combinations(choices: Choices) -> Iterator[dict[str, Any]]:
    return (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))


def count_combinations(choices: Choices) -> int:
    return math.prod(map(len, choices.values()))


@dataclass(frozen=True)
class When:
    """The archs, and the values of types, constants or defines, that a rule applies to."""

    archs: frozenset[Arch] | None = None
    values: Choices = field(default_factory=dict)

    def holds(self, arch: Arch, facts: Constants) -> bool:
        return (self.archs is None or arch in self.archs) and all(
            any(same(facts[name], value) for value in values) for name, values in self.values.items()
        )


@dataclass(frozen=True)
class Rules:
    """Where a kernel or library is left out, and what its images must hold."""

    min_arch: Arch | None
    only_archs: tuple[Arch, ...]
    unsupported: tuple[tuple[When, str], ...]
    requires: tuple[tuple[When, str], ...]

    def why_absent(self, arch: Arch) -> str | None:
        if self.min_arch and arch < self.min_arch:
            return f"it needs {self.min_arch} or later"
        if self.only_archs and arch not in self.only_archs:
            return f"it is only for {' '.join(map(str, self.only_archs))}"
        return None

    def why_unsupported(self, arch: Arch, facts: Constants) -> str | None:
        return next((reason for when, reason in self.unsupported if when.holds(arch, facts)), None)

    def instructions(self, arch: Arch, facts: Constants) -> tuple[str, ...]:
        return tuple(instruction for when, instruction in self.requires if when.holds(arch, facts))


@dataclass(frozen=True)
class Place:
    """A file or folder, and the installed package that it is in, if any."""

    path: Path
    package: str | None = None
    within: str = ""


def in_package(package: str, within: str) -> Path | None:
    """Where an installed package has a file or folder, or would have it. The package is not imported."""
    spec = importlib.util.find_spec(package)
    paths = [Path(root, within) for root in (spec and spec.submodule_search_locations) or ()]
    return next(filter(Path.exists, paths), paths[0]) if paths else None


class Fields:
    """Reads the fields of one file. Each error names the file and the key."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.folder = file.parent

    def error(self, key: str, problem: object) -> InputError:
        return InputError(f"{self.file}: {key_prefix(self.file)}{key}: {problem}")

    def parsed(self, key: str, parse: Any, *args: Any, hint: str = "") -> Any:
        try:
            return parse(*args)
        except ValueError as error:
            raise self.error(key, f"{error}{hint}") from None

    def pin(self, key: str, table: Json) -> str | None:
        if (release := table.get("triton")) not in (None, *LOCKED_TRITONS):
            raise self.error(f"{key}.triton", f"the matrix has Triton {', '.join(LOCKED_TRITONS)}. Name one of them.")
        return release and str(release)

    def archs(self, key: str, written: str | list[str]) -> tuple[Arch, ...]:
        return tuple(self.parsed(key, parse_archs, joined(written)))

    def platforms(self, key: str, written: str | list[str] | None) -> tuple[Platform, ...]:
        return () if written is None else tuple(self.parsed(key, parse_platforms, joined(written)))

    def paths(self, key: str, names: Any, *, folder: bool = False) -> tuple[Path, ...]:
        return tuple(self.existing(key, self.folder / name, folder=folder) for name in names)

    def existing(self, key: str, path: Path, *, folder: bool) -> Path:
        if path.is_dir() if folder else path.is_file():
            return path
        hint = "Paths are relative to this file, with forward slashes."
        if "\\" not in path.name and path.parent.is_dir():
            hint = suggestion(path.name, sorted(p.name for p in path.parent.iterdir() if p.is_dir() == folder))
        raise self.error(key, f"there is no {'folder' if folder else 'file'} {path}. {hint}")

    def place(self, key: str, written: Any, *, folder: bool) -> Place:
        if isinstance(written, str):
            return Place(self.existing(key, self.folder / written, folder=folder))
        package, within = written["package"], written["path"]
        if not (path := in_package(package, within)):
            raise self.error(key, f"the package {package} is not installed. Install it beside strata-build.")
        return Place(self.existing(key, path, folder=folder), package, within)

    def when(self, key: str, table: Json, choices: Choices) -> When:
        written = dict(table.get("when", {}))
        archs = frozenset(self.archs(f"{key}.when.arch", written.pop("arch"))) if "arch" in written else None
        values = self.constants(f"{key}.when", written)
        for name, wanted in values.items():
            if name not in choices:
                raise self.error(f"{key}.when.{name}", f"unknown key. {suggestion(name, ['arch', *choices])}")
            for value in wanted:
                if not any(same(value, built) for built in choices[name]):
                    hint = suggestion(show(value), map(show, choices[name]))
                    raise self.error(
                        f"{key}.when.{name}", f"{value!r} is never built, so the rule never applies. {hint}"
                    )
        return When(archs, values)

    def rules(self, key: str, table: Json, choices: Choices) -> Rules:
        def rules_of(kind: str, field: str) -> tuple[tuple[When, str], ...]:
            rules = enumerate(table.get(kind, ()))
            return tuple((self.when(f"{key}.{kind}[{index}]", rule, choices), rule[field]) for index, rule in rules)

        return Rules(
            min_arch=self.archs(f"{key}.min-arch", table["min-arch"])[0] if "min-arch" in table else None,
            only_archs=self.archs(f"{key}.only-arch", table["only-arch"]) if "only-arch" in table else (),
            unsupported=rules_of("unsupported", "reason"),
            requires=rules_of("requires", "instruction"),
        )

    def constant(self, key: str, written: Any) -> Any:
        if isinstance(written, list):
            return [self.constant(key, item) for item in written]
        if isinstance(written, float) and not math.isfinite(written):
            return {"float": str(written)}
        if isinstance(written, dict) and "dtype" in written:
            return {"dtype": self.parsed(key, dtype_name, written["dtype"])}
        return None if written == {"none": True} else written

    def constants(self, key: str, table: Json) -> Choices:
        return as_choices({name: self.constant(f"{key}.{name}", values) for name, values in table.items()})


def joined(written: str | list[str]) -> str:
    return written if isinstance(written, str) else " ".join(written)


def as_choices(table: Json) -> Choices:
    """A lone value is a list of one, and a value listed twice counts once."""
    lists = {name: values if isinstance(values, list) else [values] for name, values in table.items()}
    return {name: list({canonical(value): value for value in values}.values()) for name, values in lists.items()}
