"""The settings that init writes for what it found."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from strata_build.init.extension_tables import FoundExtensions
from strata_build.init.setups import SetupPackage
from strata_build.init.survey import Survey
from strata_build.kinds.extension.planning import installed_torch
from strata_build.project.packages import PythonPackage, is_shipped
from strata_build.project.toml_text import toml_key, toml_table
from strata_kernels.format.signature import Json
from strata_matrix import BUILD_PLATFORM, LOCKED_PYTHONS, LOCKED_TORCHES, Arch, Platform, cells_for

RECORDING = "launches.jsonl"
_EXAMPLE = """\
# An example of a declared kernel. Recorded kernels need no table, so delete this once you have recorded yours.
[triton.add]
function = "example_kernel:add"
signature = { x = "*T:16", y = "*T:16", out = "*T:16", n = "i32:16" }
types = { T = ["fp16", "fp32"] }
general = true
configs = [{ BLOCK = 1024 }]
"""


def torch_to_build_for() -> str:
    return next((each for each in LOCKED_TORCHES if each == installed_torch()), LOCKED_TORCHES[-1])


def python_to_build_for() -> str:
    running = "{}.{}".format(*sys.version_info)
    return running if running in LOCKED_PYTHONS else LOCKED_PYTHONS[-1]


@dataclass(frozen=True)
class NewSettings:
    folder: Path
    package: PythonPackage | None  # whose pyproject.toml is to hold them
    from_setup: SetupPackage | None  # or else, what its setup.py says today
    name: str
    archs: Sequence[Arch]
    platforms: Sequence[Platform]
    found: Survey
    extensions: FoundExtensions
    workload: str

    @property
    def version(self) -> str:
        """For a strata.toml."""
        try:
            return Version(str(self.from_setup and self.from_setup.version)).public
        except InvalidVersion:
            return "0.1.0"

    @property
    def prefix(self) -> str:
        return "tool.strata." if self.package else ""

    @property
    def has_extensions(self) -> bool:
        return bool(self.found.loaders or self.extensions.tables or self.extensions.foreign)

    @property
    def cuda_sources(self) -> list[str]:
        """An extension's kernels often lie in files that include nothing of torch's."""
        return [] if self.has_extensions else self.found.cuda_sources

    @property
    def is_recorded(self) -> bool:
        """Where nothing was found, an installed package may have the kernels."""
        return bool(self.found.has_triton or self.found.loaders or not (self.cuda_sources or self.has_extensions))

    @property
    def has_example(self) -> bool:
        return not (self.package or self.found.has_triton or self.has_extensions or self.cuda_sources)

    @property
    def first_arch(self) -> Arch:
        """One that leaves out the fewest extensions."""
        return max(self.archs, key=lambda arch: sum(arch in each for each in self.extensions.archs.values()))

    def text(self) -> str:
        tables = [toml_table(f"{self.prefix}cache", self._cache())]
        tables += [self.extension_table(name, table) for name, table in self.extensions.tables.items()]
        if self.cuda_sources:
            tables.append(toml_table(f"{self.prefix}cuda.main", {"sources": self.cuda_sources}))
        if self.has_example:
            tables.append(_EXAMPLE)
        return "\n".join(tables if self.package else ["format = 1\n", *tables])

    def extension_table(self, name: str, table: Json) -> str:
        return toml_table(f"{self.prefix}extension.{toml_key(name)}", table)

    def _cache(self) -> Json:
        is_implied = self.package and self.name == f"{self.package.name}-kernels"
        cache: Json = {"name": "" if is_implied else self.name, "version": "" if self.package else self.version}
        cache["archs"] = " ".join(map(str, self.archs))
        needed = [cell.platform for cell in cells_for(self.archs) if not {*cell.platforms} & {*self.platforms}]
        if (hosts := [each.name for each in dict.fromkeys([*self.platforms, *needed])]) != [BUILD_PLATFORM.name]:
            cache["platforms"] = hosts
        if self.extensions.tables or self.extensions.foreign or "torch" in self.found.loaders:
            cache |= {"torch": torch_to_build_for(), "python": python_to_build_for()}
        if self.is_recorded:
            cache |= {"launches": [RECORDING], "workload": self.workload}
            root = (self.from_setup and self.from_setup.root) or "src"
            if not self.package and (self.folder / root).is_dir():
                cache["import-paths"] = [root]
            if self.from_setup:
                cache["activate-on"] = [name for name in self.from_setup.modules if is_shipped(name)]
        return cache
