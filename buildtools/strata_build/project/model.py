"""What a project's settings say, as values."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from strata_build.errors import InputError
from strata_build.project.declarations import CudaLibrary, DeclaredExtension, DeviceKernel, TritonKernel
from strata_build.project.files import key_prefix
from strata_build.project.packages import PythonPackage
from strata_build.project.widenings import Widening
from strata_matrix import BUILD_PLATFORM, Arch, Cell, Platform
from strata_matrix.cards import Card

MAX_VARIANTS = 20_000  # of one cell
_Declared = TypeVar("_Declared")


@dataclass(frozen=True)
class Override:
    """A smaller tile for a recorded kernel on some archs. Its constants are upper limits."""

    function: str
    archs: tuple[Arch, ...]
    config: dict[str, int]


@dataclass(frozen=True)
class Project:
    """A project's whole settings, with their paths resolved."""

    file: Path
    name: str
    stated_version: str | None
    description: str | None
    license: str | None
    cells: tuple[Cell, ...]  # those that it publishes
    dependencies: tuple[str, ...]
    import_paths: tuple[Path, ...]
    recordings: tuple[Path, ...]
    tuning: tuple[Path, ...]
    leave_out_unbuildable: bool
    all_configs: bool
    declarations: tuple[object, ...]  # one for each table that declares something to build
    triton: str | None = None  # the pinned release
    exact_products: bool = False
    overrides: tuple[Override, ...] = ()
    cards: tuple[Card, ...] = ()  # those that `record` answers as
    torch: tuple[str, ...] = ()  # the releases that extensions are built for, oldest first. Empty: the default
    python: tuple[str, ...] = ()
    platforms: tuple[Platform, ...] = (BUILD_PLATFORM,)
    widenings: tuple[Widening, ...] = ()
    package: PythonPackage | None = None  # the library whose pyproject.toml holds the settings
    activate_on: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()

    @property
    def version(self) -> str:
        """Raises InputError if it is the package's, and that cannot be found."""
        return self.stated_version or (self.package.version if self.package else "")

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def kernels(self) -> tuple[TritonKernel, ...]:
        return self.declared(TritonKernel)

    @property
    def libraries(self) -> tuple[CudaLibrary, ...]:
        return self.declared(CudaLibrary)

    @property
    def extensions(self) -> tuple[DeclaredExtension, ...]:
        return self.declared(DeclaredExtension)

    @property
    def device_kernels(self) -> tuple[DeviceKernel, ...]:
        return self.declared(DeviceKernel)

    def declared(self, of: type[_Declared]) -> tuple[_Declared, ...]:
        return tuple(each for each in self.declarations if type(each) is of)

    def error(self, key: str, problem: str, *, command: str | None = None) -> InputError:
        return InputError(f"{self.file}: {key_prefix(self.file)}{key}: {problem}", command=command)

    def unlisted_recording(self, path: Path) -> str:
        name = json.dumps(os.path.relpath(path, self.folder), ensure_ascii=False)
        return (
            f"No wheel holds the launches in {path}, since {self.file} does not list it. Add {name} to cache.launches."
        )
