"""Reads a project's settings. Whatever can be checked without importing the project is checked here."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from packaging.licenses import canonicalize_license_expression
from packaging.requirements import Requirement
from packaging.version import Version as PackageVersion

import strata_kernels
from strata_build.errors import InputError
from strata_build.project.declarations import READERS
from strata_build.project.fields import Fields, as_choices, count_combinations, joined
from strata_build.project.files import OWN_FILE, PYPROJECT, find_settings, key_prefix, read_toml
from strata_build.project.model import MAX_VARIANTS, Override, Project
from strata_build.project.packages import PythonPackage
from strata_build.project.releases import python_releases, torch_releases
from strata_build.project.validation import validate
from strata_build.project.widenings import read_widening
from strata_kernels.format.signature import Json
from strata_kernels.runtime.discovery import canonical_name
from strata_matrix import BUILD_PLATFORM, Cell, Platform, cells_for, parse_archs
from strata_matrix.cards import Card, card_like, parse_card

SCHEMA = Path(__file__).with_name("schema.json")
SHIPPED_PROJECT = Path(strata_kernels.__file__).parent / "ops"


def read_project(location: Path, *, recordings_exist: bool = True, platforms: Sequence[Platform] = ()) -> Project:
    """`location` is the project's folder, or the file itself. `platforms` serve if it names none."""
    if not (file := find_settings(location)):
        folder = location.absolute().parent if location.is_file() else location.absolute()
        raise InputError(
            f"{folder / OWN_FILE} does not exist, and no {PYPROJECT} there has a [tool.strata]. Name a folder that has "
            "either, or write one with `strata-build init`."
        )
    document = read_toml(file)
    package = PythonPackage(file, document) if file.name == PYPROJECT else None
    if package:
        document = document["tool"]["strata"]
        document = {"cache": {}} | document if isinstance(document, dict) else document
    validate(document, SCHEMA, file, key_prefix(file))
    return _Reader(file, package).project(document, recordings_exist, tuple(platforms) or (BUILD_PLATFORM,))


def project_if_any(location: Path) -> Project | None:
    """For a command that also works with no project, or before its recordings exist."""
    return read_project(location, recordings_exist=False) if find_settings(location) else None


class _Reader(Fields):
    def __init__(self, file: Path, package: PythonPackage | None) -> None:
        super().__init__(file)
        self._package = package

    def project(self, document: Json, recordings_exist: bool, platforms: tuple[Platform, ...]) -> Project:
        cache = document["cache"]
        package = self._package
        tables = [(kind, name, table) for kind in READERS for name, table in document.get(kind, {}).items()]
        platforms = self.platforms("cache.platforms", cache.get("platforms")) or platforms
        if not (tables or cache.get("launches")):
            kinds = ", ".join(f"[{kind}.NAME]" for kind in READERS)
            raise self.error("cache", f"there is nothing to build. Add {kinds} or cache.launches.")
        if both := document.get("triton", {}).keys() & document.get("kernel", {}).keys():
            raise self.error(f"kernel.{min(both)}", "a Triton kernel has this name too. Rename one.")
        self.check_count(tables)
        listed = cache.get("launches", ())
        licence = cache.get("license")
        version = cache.get("version")
        if version is not None:
            version = str(self.parsed("cache.version", PackageVersion, version, hint='. Write it as "1.2.0".'))
        elif not package:
            raise self.error("cache.version", 'missing. Add it. The wheels\' version, in quotes: "1.2.0".')
        if licence:
            licence = self.parsed("cache.license", canonicalize_license_expression, licence)
        import_paths = self.paths("cache.import-paths", cache.get("import-paths", ()), folder=True)
        return Project(
            file=self.file,
            name=self.name(cache),
            stated_version=version,
            description=cache.get("description"),
            license=licence or (package.license if package else None),
            cells=self.cells(cache, platforms),
            dependencies=tuple(
                str(self.parsed("cache.dependencies", Requirement, text)) for text in cache.get("dependencies", ())
            ),
            import_paths=tuple(dict.fromkeys([*import_paths, *(package.import_paths if package else ())])),
            recordings=self.paths("cache.launches", listed)
            if recordings_exist
            else tuple(map(self.folder.joinpath, listed)),
            tuning=self.paths("cache.tuning", cache.get("tuning", ())),
            leave_out_unbuildable=cache.get("unbuildable") == "leave-out",
            exact_products=cache.get("products") == "exact",
            all_configs=cache.get("configs") == "all",
            declarations=tuple(READERS[kind](self, f"{kind}.{name}", name, table) for kind, name, table in tables),
            triton=self.pin("cache", cache),
            overrides=tuple(
                Override(table["function"], tuple(self.archs("override.arch", table["arch"])), table["config"])
                for table in document.get("override", ())
            ),
            cards=tuple(map(self.card, cache.get("cards", ()))),
            torch=self.parsed("cache.torch", torch_releases, cache.get("torch", ())),
            python=self.parsed("cache.python", python_releases, cache.get("python", ())),
            platforms=platforms,
            widenings=tuple(
                read_widening(self, f"widen[{index}]", table) for index, table in enumerate(document.get("widen", ()))
            ),
            package=package,
            activate_on=tuple(cache.get("activate-on", package.modules if package else ())),
            workload=tuple(self.parsed("cache.workload", shlex.split, cache.get("workload", ""))),
        )

    def name(self, cache: Json) -> str:
        package = self._package
        if "name" not in cache and not package:
            raise self.error("cache.name", 'missing. Add it. The main wheel\'s name, such as "myengine-kernels".')
        name = canonical_name(cache["name"] if "name" in cache or not package else f"{package.name}-kernels")
        if package and package.states_name and name == package.name:
            raise self.error(
                "cache.name", f"{name} is the package's own name, so the two would replace each other. Choose another."
            )
        return name

    def card(self, given: str | Json) -> Card:
        if isinstance(given, str):
            return self.parsed("cache.cards", parse_card, given)  # type: ignore[no-any-return]
        arch, *others = self.archs("cache.cards.arch", given["arch"])
        if others:
            raise self.error("cache.cards.arch", f'{given["name"]} has one arch. Name it, as in "{arch}".')
        return card_like(given["name"], arch.number, given["sm-count"])

    def cells(self, cache: Json, platforms: tuple[Platform, ...]) -> tuple[Cell, ...]:
        major = cache.get("cuda")
        if "archs" not in cache:
            self.parsed("cache.cuda", cells_for, (), major)
            every = cells_for(parse_archs("all", platforms=platforms))
            return tuple(cell for cell in every if major in (None, cell.cuda.major))
        archs = self.parsed("cache.archs", parse_archs, joined(cache["archs"]), None, platforms)
        cells: tuple[Cell, ...] = self.parsed("cache.archs", cells_for, archs, major)
        for cell in cells:
            if not {*cell.platforms} & {*platforms}:
                raise self.error(
                    "cache.archs", f"{only_on(cell)}. Add that to cache.platforms, or take {cell.arch} out."
                )
        return cells

    def check_count(self, tables: list[tuple[str, str, Json]]) -> None:
        counts = {
            f"{kind}.{name}": math.prod(
                count_combinations(as_choices(table.get(key, {}))) for key in ("types", "constants", "defines")
            )
            * (2 if table.get("general") else 1)
            for kind, name, table in tables
        }
        if (total := sum(counts.values())) > MAX_VARIANTS:
            largest = max(counts, key=counts.__getitem__)
            raise self.error(
                largest,
                f"the project has {total:,} variants, {counts[largest]:,} of them here, and the limit is "
                f"{MAX_VARIANTS:,}. List fewer values, or record the ones in use with `strata-build record`.",
            )


def only_on(cell: Cell) -> str:
    return f"{cell.arch} exists only on {' and '.join(map(str, cell.platforms))}"
