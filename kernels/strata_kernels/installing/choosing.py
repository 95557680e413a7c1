"""Chooses the wheels that the sources must supply, and leaves every other requirement to the installer."""

import email
import importlib.metadata
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.tags import sys_tags
from packaging.version import Version

from strata_kernels.errors import StrataError, install_command
from strata_kernels.installing.sources import OfferedWheel, WheelSource
from strata_kernels.runtime.discovery import SHIPPED, canonical_name
from strata_matrix import CELLS, Cell

_NO_WHEELS_NEEDED = (
    " A package that publishes no wheels of kernels needs none: `strata-kernels run -- COMMAND` compiles its Triton "
    "kernels for this card."
)


class Chosen(NamedTuple):
    """A distribution that the environment will hold."""

    version: Version
    requires: tuple[Requirement, ...]
    extras: frozenset[str]
    file: Path | None  # None if the installed one stays


class Basket:
    """A name that is ours, the project's, or in a source never comes from an index. Downloads go into `folder`."""

    def __init__(self, project: str, sources: Sequence[WheelSource], folder: Path) -> None:
        self.project = project
        self._sources = sources
        self._folder = folder
        mains = SHIPPED, project, f"{project}-kernels"  # the project may be a library, whose extras name its kernels
        self._cells = {f"{main}-{cell}" for main in mains for cell in CELLS}
        self.reserved = {*mains, *self._cells}
        self.chosen: dict[str, Chosen] = {}
        self.others: list[str] = []  # requirements for the installer to resolve
        self._followed: set[tuple[str, str]] = set()  # each name, with each extra whose requirements were added
        self._ranks = {tag: -index for index, tag in reversed(list(enumerate(sys_tags())))}

    @property
    def files(self) -> dict[str, Path]:
        return {name: each.file for name, each in self.chosen.items() if each.file}

    def choose_main(self, specifier: SpecifierSet, *, replaces: bool) -> Chosen:
        """The sources' newest, unless they have none or it need not be replaced: then the installed one, if it fits."""
        kept = _installed(self.project, specifier)
        if not kept or (replaces and self._offered(self.project)):
            kept = self._take(self.project, specifier)
        self.chosen[self.project] = kept
        return kept

    def cells_offered(self) -> list[Cell]:
        """Those of the chosen release that the sources hold. A folder often has only some."""
        main = self.chosen[self.project]
        pin = SpecifierSet(f"=={main.version}")
        return [cell for cell in CELLS if cell.name in main.extras and self._best(f"{self.project}-{cell}", pin)]

    def add(self, requirement: Requirement) -> None:
        name = canonical_name(requirement.name)
        specifier = requirement.specifier
        if name not in self.chosen:
            # An arch wheel is always installed afresh, which repairs a damaged one and takes up a rebuilt one.
            kept = None if name in self._cells else _installed(name, specifier)
            if name not in self.reserved and (kept or requirement.url or not self._offered(name)):
                self.others.append(_without_marker(requirement))
                return
            self.chosen[name] = kept or self._take(name, specifier)
        chosen = self.chosen[name]
        if not specifier.contains(chosen.version, prereleases=True):
            raise StrataError(
                f"{name} {chosen.version} was chosen, but another wheel needs {name}{specifier}. Install that first."
            )
        for extra in ("", *sorted(map(canonical_name, requirement.extras))):
            if (name, extra) not in self._followed:
                self._followed.add((name, extra))
                for each in chosen.requires:
                    if each.marker.evaluate({"extra": extra}) if each.marker else not extra:
                        self.add(each)

    def constraints(self) -> list[str]:
        """They keep the installer from an index's copy, even where another package requires one of these names."""
        lines = [f"{name} @ {file.as_uri()}" for name, file in self.files.items()]
        for name in sorted({*self.reserved, *self.chosen} - {*self.files}):
            version = installed_version(name)
            lines.append(f"{name}=={version}" if version else f"{name}<0")
        return lines

    def _offered(self, name: str) -> list[OfferedWheel]:
        """The first source that has the name is the only one for it."""
        return next(filter(None, (source.wheels(name) for source in self._sources)), [])

    def _best(self, name: str, specifier: SpecifierSet) -> OfferedWheel | None:
        is_pinned = any(each.operator == "==" for each in specifier)
        usable = [
            each for each in self._offered(name) if each.tags & self._ranks.keys() and (is_pinned or not each.is_yanked)
        ]
        versions = {each.version for each in usable}
        fitting = set(specifier.filter(versions)) or set(specifier.filter(versions, prereleases=True))

        def preference(wheel: OfferedWheel) -> tuple[object, ...]:
            return wheel.version, max(self._ranks[tag] for tag in wheel.tags & self._ranks.keys()), wheel.build

        return max((each for each in usable if each.version in fitting), key=preference, default=None)

    def _take(self, name: str, specifier: SpecifierSet) -> Chosen:
        if not (wheel := self._best(name, specifier)):
            raise self._lacking(name, specifier)
        file = wheel.source.fetch(wheel, self._folder)
        try:
            with zipfile.ZipFile(file) as archive:
                (entry,) = (each for each in archive.namelist() if each.partition("-info/")[2] == "METADATA")
                metadata = email.message_from_bytes(archive.read(entry))
            requires, extras = (metadata.get_all(field, []) for field in ("Requires-Dist", "Provides-Extra"))
            return _described(wheel.version, requires, extras, file)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise StrataError(f"{wheel.file_name} in {wheel.source} is damaged: {error}. Replace it.") from None

    def _lacking(self, name: str, specifier: SpecifierSet) -> StrataError:
        if not self._sources:
            return nowhere_to_look(self.project)
        held = ", ".join(each.file_name for each in self._offered(name)[-5:])
        cause = f"{' or '.join(map(str, self._sources))} has no wheel of {name}{specifier} for this machine."
        if held:
            return StrataError(f"{cause} It has {held}. Name one of those versions, or add the wheel.")
        maker = " `strata-build runtime` makes it." if name == SHIPPED else _NO_WHEELS_NEEDED
        return StrataError(f"{cause} Add it there, or name its place with another --from.{maker}")


def nowhere_to_look(project: str) -> StrataError:
    return StrataError(
        f"Say where the wheels of {project} are. An index may hold a stranger's package under the same name, so they "
        f"come only from a folder or an address that you name.{'' if project == SHIPPED else _NO_WHEELS_NEEDED}",
        command=install_command(project),
    )


def installed_version(name: str) -> str | None:
    found = _distribution(name)
    return found.version if found else None


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    # An uninstall can leave an empty folder.
    return next((each for each in importlib.metadata.distributions(name=name) if each.read_text("METADATA")), None)


def _installed(name: str, specifier: SpecifierSet) -> Chosen | None:
    if not (found := _distribution(name)):
        return None
    try:
        extras = found.metadata.get_all("Provides-Extra") or ()
        kept = _described(Version(found.version), found.requires or (), extras, None)
    except (InvalidRequirement, ValueError):
        return None
    return kept if specifier.contains(kept.version, prereleases=True) else None


def _described(version: Version, requires: Iterable[str], extras: Iterable[str], file: Path | None) -> Chosen:
    return Chosen(version, tuple(map(Requirement, requires)), frozenset(map(canonical_name, extras)), file)


def _without_marker(requirement: Requirement) -> str:
    bare = Requirement(str(requirement))
    bare.marker = None
    return str(bare)
