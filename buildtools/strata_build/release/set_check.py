"""Whether a folder of wheels is one whole release. The main wheel's extras say which cells it must have."""

import contextlib
import io
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from strata_build.release.wheel_files import DamagedWheelError, WheelFile, applies
from strata_build.wheels.caches import extras
from strata_build.wheels.launcher import launcher_name
from strata_build.wheels.provenance import TOOLCHAIN_FILE
from strata_kernels.audit.inspection import find_problems
from strata_kernels.binary import BinaryError, read_binary, read_stream
from strata_kernels.errors import CacheError
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import canonical
from strata_kernels.format.sizes import show_size
from strata_kernels.runtime.discovery import SHIPPED, VERSION_FILE, project_folder
from strata_matrix import BUILD_PLATFORM, CELLS, PLATFORMS, Cell, Platform

_MOST_LISTED = 5


@dataclass(frozen=True)
class SetCheck:
    projects: dict[str, str]  # to their versions
    problems: list[str]


def check_set(wheels: Sequence[WheelFile], *, max_size: int, version: Version | None = None) -> SetCheck:
    problems = [problem for wheel in wheels for problem in _file_problems(wheel, max_size)]
    # Other wheels may lie beside a project's own: its dependencies, the runtime among them.
    names = {wheel.project for wheel in wheels if wheel.cell or _is_top(wheel)}
    if not names and any(wheel.name == SHIPPED for wheel in wheels):
        names = {SHIPPED}
    if not names:
        problems.append("No wheel here was made by strata-build. Name the folder that `strata-build wheel` wrote.")
    projects = {}
    for name in sorted(names):
        own = [wheel for wheel in wheels if wheel.project == name]
        projects[name] = str(version or _release_version(own))
        problems += _project_problems(own, Version(projects[name]), [each for each in wheels if each.name == SHIPPED])
    return SetCheck(projects, list(dict.fromkeys(problems)))


def _version_file(wheel: WheelFile) -> str:
    return f"{project_folder(wheel.name)}/{VERSION_FILE}"


def _is_top(wheel: WheelFile) -> bool:
    try:
        return _version_file(wheel) in wheel.files
    except DamagedWheelError:
        return False


def _release_version(own: list[WheelFile]) -> Version:
    return max([wheel.version for wheel in own if not wheel.cell] or [wheel.version for wheel in own])


def _some(names: Sequence[object]) -> str:
    rest = len(names) - _MOST_LISTED
    listed = ", ".join(map(str, names[:_MOST_LISTED]))
    return f"{listed} and {rest} more" if rest > 0 else listed


def _file_problems(wheel: WheelFile, max_size: int) -> Iterator[str]:
    if wheel.size > max_size:
        yield (
            f"{wheel} is {show_size(wheel.size)}, and the budget is {show_size(max_size)}. Build fewer variants, or "
            "raise --max-size if your index allows it."
        )
    try:
        name = canonicalize_name(wheel.metadata.get("name", ""))
        version = wheel.metadata.get("version")
        if (name, version) != (wheel.name, str(wheel.version)):
            yield f"{wheel} has the metadata of {name} {version}. Build it again, and don't rename it."
        if changed := wheel.unlike_record():
            yield f"{wheel} does not match its RECORD: {_some(changed)}. Build it again."
    except DamagedWheelError as error:
        yield str(error)


def _project_problems(own: list[WheelFile], version: Version, runtimes: list[WheelFile]) -> Iterator[str]:
    project = own[0].project
    for wheel in own:
        if wheel.version != version:
            yield f"{wheel} has version {wheel.version}, and the release is {version}. Remove it, or build it again."
    current = [wheel for wheel in own if wheel.version == version]
    tops = [wheel for wheel in current if not wheel.cell]
    cells = [wheel for wheel in current if wheel.cell]
    for (name, platform), count in Counter((wheel.name, wheel.platform) for wheel in cells).items():
        if count > 1:
            yield f"There are {count} wheels of {name} {version} for {platform}. Keep one."
    if tops and project == SHIPPED:
        for platform in {wheel.platform for wheel in cells if wheel.platform} - {top.platform for top in tops}:
            yield f"There is no runtime for {platform}. Build it with `strata-build runtime --platform {platform}`."
    if current and not tops:
        yield f"There is no main wheel {project} {version}, whose extras install the cells. Every build writes one."
    sources: defaultdict[str, dict[str, WheelFile]] = defaultdict(dict)
    builders: dict[str | None, WheelFile] = {}
    images: dict[Cell, tuple[WheelFile, set[str]]] = {}
    for wheel in current:
        try:
            if f"{wheel.dist_info}/{TOOLCHAIN_FILE}" not in wheel.files:
                yield f"{wheel} does not record its toolchain. Build it again."
            if wheel.cell:
                yield from _cell_problems(wheel, wheel.cell, sources, builders, images)
            else:
                yield from _top_problems(wheel, cells)
            needed = wheel.requirements_of("").get(SHIPPED)
            if needed and runtimes and not any(needed.specifier.contains(each.version, True) for each in runtimes):
                yield f"{wheel} needs {needed}, and the set has {_some(runtimes)}. Replace that wheel."
        except DamagedWheelError as error:
            yield str(error)
    if len(builders) > 1:
        found = _some([f"{release} made {wheel}" for release, wheel in builders.items()])
        yield f"The cells come from different releases of strata-build: {found}. Build them all with one."


def _top_problems(top: WheelFile, cell_wheels: list[WheelFile]) -> Iterator[str]:
    if top.name == SHIPPED:
        yield from _launcher_problems(top)
    elif not _is_top(top) or top.read(_version_file(top)).strip() != str(top.version).encode():
        yield f"{top} does not hold its version in {_version_file(top)}. Build it again."
    pins = {extra: top.own_pins(extra) for extra in top.metadata.get("provides_extra", [])}
    named = {canonicalize_name(pin.name) for listed in pins.values() for pin in listed}
    if not (cells := [cell for cell in CELLS if f"{top.name}-{cell}" in named]):
        yield f"{top} has no extra that installs a cell. Build it again."
        return
    # One runtime names every platform's cells, and answers for its own. A main wheel lists the platforms that it has.
    listed = [each for each in PLATFORMS.values() if each.name in top.metadata.get("platforms", [BUILD_PLATFORM.name])]
    platforms = [top.platform or BUILD_PLATFORM] if top.name == SHIPPED else listed
    for extra, right in extras(top.name, str(top.version), cells, () if top.name == SHIPPED else listed).items():
        if _installs(pins.get(extra, []), extra) != _installs(map(Requirement, right), extra):
            found = [f"{pin.name}{pin.specifier}" for pin in pins.get(extra, [])]
            yield (
                f"{top.name}[{extra}] installs {_some(found) or 'nothing'}, and should install "
                f"{_some(right)}. Build {top} again, from extras that match the matrix and the version."
            )
    held = {(wheel.cell, wheel.platform) for wheel in cell_wheels}
    for cell, platform in itertools.product(cells, platforms):
        if platform in cell.platforms and (cell, platform) not in held:
            where = f" for {platform}" if platform != BUILD_PLATFORM else ""
            option = f" --platform {platform}" if where else ""
            yield (
                f"{top.name}[{cell.arch}] needs {top.name}-{cell} {top.version}{where}, which is missing. Build it "
                f"with --arch {cell.arch} --cuda {cell.cuda.major}{option}, or leave it out of `archs` under [cache]."
            )
    for wheel in cell_wheels:
        if wheel.cell not in cells:
            yield (
                f"No extra of {top} installs {wheel}. If it was built apart, run `strata-build gather`. Otherwise "
                "remove it, or add its arch to `archs` under [cache]."
            )
        elif top.name != SHIPPED and wheel.platform and wheel.platform not in platforms:
            yield f"{top} was not built for {wheel}. Remove that, or add {wheel.platform} to `platforms` under [cache]."


def _installs(pins: Iterable[Requirement], extra: str) -> set[tuple[str, str, Platform]]:
    return {
        (canonicalize_name(pin.name), str(pin.specifier), each)
        for pin in pins
        for each in PLATFORMS.values()
        if applies(pin, extra, each)
    }


def _launcher_problems(runtime: WheelFile) -> Iterator[str]:
    platform = runtime.platform or BUILD_PLATFORM
    if (name := launcher_name(platform)) not in runtime.files:
        yield f"{runtime} has no launcher, so it could run nothing. Build it with a C compiler."
        return
    with contextlib.suppress(BinaryError):  # it then differs from its RECORD
        if (host := read_stream(io.BytesIO(runtime.read(name)), name).host) != platform.name:
            yield f"{runtime} has a launcher for {host}. Build it again, and don't rename it."


def _cell_problems(
    wheel: WheelFile,
    cell: Cell,
    sources: dict[str, dict[str, WheelFile]],
    builders: dict[str | None, WheelFile],
    images: dict[Cell, tuple[WheelFile, set[str]]],
) -> Iterator[str]:
    """Adds to `sources`, `builders` and `images`, which the wheels of one release must agree on."""
    if wheel.platform not in cell.platforms:
        tags = " or ".join(each.wheel_tag for each in cell.platforms)
        yield f"{wheel} is not tagged {tags}. Build it again, and don't rename it."
    own_folders = f"{wheel.cache_folder}/", f"{wheel.dist_info}/"
    if strays := [name for name in wheel.files if not name.startswith(own_folders)]:
        yield f"{wheel} holds files outside {wheel.cache_folder}: {_some(strays)}. Build it again."
    with wheel.unpacked_cache() as folder:
        if faults := cache_problems(wheel, folder):
            yield from (f"{wheel}: {fault}. Build it again." for fault in faults[:_MOST_LISTED])
            return
        manifest = Manifest(folder)
        builders.setdefault(manifest.toolchain.get(SHIPPED), wheel)
        hashes = {variant.sha256 for variant in manifest.variants()}
        first, expected = images.setdefault(cell, (wheel, hashes))
        if hashes != expected:
            yield f"{first} and {wheel} hold different cubins. Build both from one commit."
        for library in (each for each in manifest.libraries() if each.file.endswith(".so") and wheel.platform):
            if (host := read_binary(folder / library.file).host) != str(wheel.platform):
                yield f"{wheel} holds {library.label} for {host}. Build it again, and don't rename it."
        for variant in manifest.variants():
            specialization = variant.signature, variant.constants, variant.config, variant.environment
            key = canonical([cell.arch.name, variant.kernel, *specialization])
            sources[key].setdefault(variant.source, wheel)
            if len(sources[key]) > 1:
                pair = " and ".join(map(str, sources[key].values()))
                yield f"{pair} hold different sources of {variant.kernel}. Build both from one commit."


def cache_problems(wheel: WheelFile, folder: Path) -> list[str]:
    """How the cache unpacked from a wheel differs from its manifest, its arch's limits or the wheel's name."""
    # A problem's command would reinstall the wheel, which is no help to its maker.
    problems = [problem.cause.removesuffix(".") for problem in find_problems(folder)]
    with contextlib.suppress(CacheError):  # which is then among the problems
        manifest = Manifest(folder)
        if (manifest.project, manifest.version, manifest.cell) != (wheel.project, str(wheel.version), wheel.cell):
            problems.insert(0, f"its manifest is that of {manifest.project} {manifest.version} for {manifest.cell}")
    return [problem.replace(f"{folder}/", "") for problem in problems]
