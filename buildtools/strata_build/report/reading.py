"""Makes a report from one release's wheels."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from strata_build.errors import BuildError, InputError
from strata_build.release.set_check import cache_problems
from strata_build.release.wheel_files import WheelFile
from strata_build.report.evidence import LEVELS, Run, levels_for
from strata_build.report.model import (
    BlockReport,
    CellReport,
    KernelReport,
    Omission,
    PlatformReport,
    Report,
    VariantReport,
)
from strata_kernels.errors import CacheError
from strata_kernels.format.entries import Variant, show_values
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import Json
from strata_kernels.runtime.kinds import kind_named
from strata_matrix import CELLS, PLATFORMS, Cell


def read_report(wheels: Sequence[WheelFile], runs: Sequence[Run] = ()) -> Report:
    """`wheels` are cells' wheels, and at least one."""
    cells = [(cell, wheel) for cell in CELLS for wheel in wheels if wheel.cell == cell]
    releases = sorted({f"{wheel.project} {wheel.version}" for _, wheel in cells})
    if len(releases) > 1:
        raise InputError(f"These wheels are of {' and '.join(releases)}. Name the wheels of one release.")
    if twice := [key for key, count in Counter((cell, wheel.platform) for cell, wheel in cells).items() if count > 1]:
        raise InputError(f"There are several wheels for {twice[0][0]}. Name one for each platform.")
    by_cell: defaultdict[Cell, list[tuple[str, CellReport]]] = defaultdict(list)
    notes = []
    order = [*PLATFORMS.values(), None]
    for cell, wheel in sorted(cells, key=lambda pair: (CELLS.index(pair[0]), order.index(pair[1].platform))):
        others = {each.sha256 for each in wheels if each.cell == cell and each is not wheel}
        levels, found = levels_for(wheel, [run for run in runs if run.wheel_sha256 not in others])
        by_cell[cell].append((str(wheel.platform or min(wheel.platforms)), _read_cell(cell, wheel, levels)))
        notes += found
    reports = list(map(_as_one, by_cell.values()))
    return Report(cells[0][1].project, str(cells[0][1].version), reports, list(dict.fromkeys(notes)))


def _as_one(wheels: list[tuple[str, CellReport]]) -> CellReport:
    first = wheels[0][1]
    common = {omission for kernel in first.kernels for omission in kernel.left_out}
    platforms = [
        PlatformReport(
            platform,
            each.wheel,
            each.sha256,
            each.size,
            [kernel.name for kernel in each.kernels if kernel.variants],
            [omission for kernel in each.kernels for omission in kernel.left_out if omission not in common],
        )
        for platform, each in wheels
    ]
    problems = [f"on {platform}, {problem}" for platform, each in wheels[1:] for problem in each.problems]
    return replace(first, problems=first.problems + problems, platforms=platforms)


def _read_cell(cell: Cell, wheel: WheelFile, levels: dict[str, str]) -> CellReport:
    with wheel.unpacked_cache() as folder:
        problems = cache_problems(wheel, folder)
        try:
            manifest = Manifest(folder)
            kernels = list(_kernels(manifest, levels, "failed" if problems else "inspected"))
        except CacheError:
            raise BuildError(f"{wheel}: {problems[0]}. Build or download it again.") from None
    problems += [f"{kernel.name} failed its tests" for kernel in kernels if levels.get(kernel.name) == "failed"]
    return CellReport(
        cell=cell.name,
        arch=cell.arch.name,
        family=cell.arch.family,
        shared_limit=cell.arch.shared_limit,
        wheel=str(wheel),
        sha256=wheel.sha256,
        size=wheel.size,
        toolchain=manifest.toolchain,
        kernels=kernels,
        problems=problems,
    )


def _kernels(manifest: Manifest, levels: dict[str, str], inspection: str) -> Iterator[KernelReport]:
    images: defaultdict[tuple[str, str], list[VariantReport]] = defaultdict(list)
    omitted: defaultdict[tuple[str, str], list[Omission]] = defaultdict(list)
    for entry in manifest.kernels():
        omitted[entry.name, _language(entry.kind)] += [Omission(entry.name, entry.left_out)] if entry.left_out else []
    for row in manifest.left_out():
        omitted[row.kernel, _language(row.kind)].append(Omission(row.label, row.reason))
    for each in manifest.variants():
        figures = each.shared + each.static_shared, each.registers, each.spills, each.tensor_cores
        report = VariantReport(each.label, each.config, *figures, each.compiler, each.checked, _changes_to(each))
        images[each.kernel, _language(each.kind)].append(report)
    for library in manifest.libraries():
        if library.left_out:
            omitted[library.name, _language(library.kind)].append(Omission(library.label, library.left_out))
        else:
            figures = library.static_shared, library.registers, library.spills, library.tensor_cores
            blocks = [
                BlockReport(row.kernel, row.registers, row.largest, row.declared) for row in manifest.blocks(library)
            ]
            report = VariantReport(library.label, {}, *figures, library.compiler, blocks=blocks)
            images[library.name, _language(library.kind)].append(report)
    for name, kind in sorted({*images, *omitted}):
        built = sorted(images[name, kind], key=lambda image: image.label)
        level = max(inspection, levels.get(name, inspection), key=LEVELS.index)
        left_out = sorted(omitted[name, kind], key=lambda omission: omission.label)
        yield KernelReport(name, kind, level if built else None, built, left_out)


def _language(kind: str) -> str:
    return "triton" if kind_named(kind).is_triton else "cuda"


def _changes_to(variant: Variant) -> list[Json]:
    """A report lists an override with the lowerings, since both change what the caller asked for."""
    changes = [lowering._asdict() for lowering in variant.lowerings]
    if override := variant.override:
        effect = f"The project has it built with {show_values(override.config)}. Sums may be taken in another order."
        changes.append({"name": "override", "effect": effect, "bound": 0.0, **override._asdict()})
    return changes
