"""What a strata.toml says, as values."""

import importlib.util
import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata_build.errors import InputError
from strata_kernels.format.entries import same
from strata_matrix import BUILD_PLATFORM, Arch, Cell, Platform, Version
from strata_matrix.cards import Card

MAX_VARIANTS = 20_000  # of one cell
SOURCE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx")
UNSAFE_IN_SOURCE = r'^/|[$`"\\,]'  # nvcc hands a source's name to a shell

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

    def holds(self, arch: Arch, facts: dict[str, Any]) -> bool:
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

    def why_unsupported(self, arch: Arch, facts: dict[str, Any]) -> str | None:
        return next((reason for when, reason in self.unsupported if when.holds(arch, facts)), None)

    def instructions(self, arch: Arch, facts: dict[str, Any]) -> tuple[str, ...]:
        return tuple(instruction for when, instruction in self.requires if when.holds(arch, facts))


@dataclass(frozen=True)
class TritonKernel:
    """A `[triton.NAME]` table."""

    name: str
    function: str
    signature: dict[str, Any]
    types: Choices
    constants: Choices
    general: tuple[str, ...]  # the arguments whose hints a general variant drops
    configs: tuple[tuple[When, dict[str, Any]], ...]
    triton: str | None
    rules: Rules


@dataclass(frozen=True)
class Override:
    """A smaller tile for a recorded kernel on some archs. Its constants are upper limits."""

    function: str
    archs: tuple[Arch, ...]
    config: dict[str, int]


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


@dataclass(frozen=True)
class CudaLibrary:
    """A `[cuda.NAME]` or `[extension.NAME]` table."""

    name: str
    sources: tuple[str, ...]
    include: tuple[Place, ...]
    nvidia_libraries: tuple[str, ...]
    packaged_libraries: tuple[Place, ...]
    defines: Choices
    std: str
    flags: tuple[tuple[When, tuple[str, ...]], ...]
    host_flags: tuple[str, ...]
    arch_specific: bool
    allow_undefined: bool
    min_cuda: Version | None
    rules: Rules
    only_platforms: tuple[Platform, ...] = ()

    def why_left_out(
        self, arch: Arch, cuda: Version, defines: dict[str, Any], platform: Platform | None = None
    ) -> str | None:
        if platform and self.only_platforms and platform not in self.only_platforms:
            return f"it is only for {' and '.join(map(str, self.only_platforms))}"
        too_old = f"it needs CUDA {self.min_cuda} or later" if self.min_cuda and cuda < self.min_cuda else None
        return self.rules.why_absent(arch) or self.rules.why_unsupported(arch, defines) or too_old

    def flags_for(self, arch: Arch, defines: dict[str, Any]) -> list[str]:
        return [flag for when, flags in self.flags if when.holds(arch, defines) for flag in flags]


@dataclass(frozen=True)
class DeviceKernel:
    """A `[kernel.NAME]` table: a `__global__` function with no host code around it."""

    code: CudaLibrary  # its one source, and how that is compiled
    function: str  # in C++, where the type variables and the constants have their values
    signature: dict[str, str]
    types: Choices
    constants: Choices
    block: tuple[str, ...]  # in C++ too, as is `shared`
    shared: str

    @property
    def name(self) -> str:
        return self.code.name


def macro_header(macros: dict[str, Any]) -> str:
    """A header keeps commas and quotes whole, where nvcc's -D would not."""
    return "".join(
        f"#define {key} {int(value) if isinstance(value, bool) else value}\n" for key, value in macros.items()
    )


@dataclass(frozen=True)
class Project:
    """A whole strata.toml, with its paths resolved."""

    file: Path
    name: str
    version: str
    description: str | None
    license: str | None
    cells: tuple[Cell, ...]  # those that it publishes
    dependencies: tuple[str, ...]
    import_paths: tuple[Path, ...]
    recordings: tuple[Path, ...]
    tuning: tuple[Path, ...]
    leave_out_unbuildable: bool
    all_configs: bool
    kernels: tuple[TritonKernel, ...]
    libraries: tuple[CudaLibrary, ...]
    triton: str | None = None  # the pinned release
    exact_products: bool = False
    overrides: tuple[Override, ...] = ()
    cards: tuple[Card, ...] = ()  # those that `record` answers as
    extensions: tuple[CudaLibrary, ...] = ()
    torch: tuple[str, ...] = ()  # the releases that extensions are built for, oldest first. Empty: the default
    python: tuple[str, ...] = ()
    platforms: tuple[Platform, ...] = (BUILD_PLATFORM,)
    device_kernels: tuple[DeviceKernel, ...] = ()

    @property
    def folder(self) -> Path:
        return self.file.parent

    def error(self, key: str, problem: str, *, command: str | None = None) -> InputError:
        return InputError(f"{self.file}: {key}: {problem}", command=command)

    def unlisted_recording(self, path: Path) -> str:
        name = json.dumps(os.path.relpath(path, self.folder), ensure_ascii=False)
        return (
            f"No wheel holds the launches in {path}, since {self.file} does not list it. Add {name} to cache.launches."
        )
