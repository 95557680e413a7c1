"""Finds the source line of a fault in a CUDA kernel's image, by building that kernel again with line information."""

import difflib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from strata_build.build import build_wheels
from strata_build.project import Project
from strata_build.project.fields import When
from strata_build.release.wheel_files import find_wheels
from strata_build.simulator.faults import FaultReport, source_of
from strata_build.simulator.ptx.syntax import PtxModule, Scope, Statement, parse
from strata_kernels.format.entries import Variant
from strata_kernels.format.manifest import Manifest


def with_lines(report: FaultReport, project: Project, manifest: Manifest) -> FaultReport:
    """A report on any other kernel is given back as it is."""
    kernels = {kernel.name: kernel for kernel in project.device_kernels}
    variant = next((each for each in manifest.variants() if each.ptx_sha256 == report.ptx_sha256), None)
    if not variant or variant.kernel not in kernels or report.sites[0].source:
        return report
    kernel = kernels[variant.kernel]
    code = replace(kernel.code, flags=(*kernel.code.flags, (When(), ("-lineinfo",))))
    alone = replace(project, declarations=(replace(kernel, code=code),), recordings=(), widenings=(), overrides=())
    with tempfile.TemporaryDirectory(prefix="strata-") as out:
        wheels = find_wheels(build_wheels(alone, [manifest.cell], Path(out)).wheels)
        with next(wheel for wheel in wheels if wheel.cell).unpacked_cache() as folder:
            rebuilt = Manifest(folder)
            twin = next((each for each in rebuilt.variants() if each.label == variant.label), None)
            if not twin:
                return report
            located = _module_of(rebuilt, twin)
    located.files = {number: _in_project(name, project) for number, name in located.files.items()}
    sources = _sources_by_line(_module_of(manifest, variant), located)
    return report.with_sources([sources.get(site.ptx_line, "") for site in report.sites])


def _module_of(manifest: Manifest, variant: Variant) -> PtxModule:
    return parse(manifest.read(variant.ptx, variant.ptx_sha256).decode())


def _in_project(name: str, project: Project) -> str:
    """A source is compiled from a copy, in a folder of another name."""
    parts = Path(name).parts
    candidates = (project.folder.joinpath(*parts[first:]) for first in range(1, len(parts)))
    return str(next((path for path in candidates if path.is_file()), name))


def _sources_by_line(shipped: PtxModule, located: PtxModule) -> dict[int, str]:
    """Line information may change a few instructions, and the names of all registers."""
    ours, theirs = (
        [statement for function in module.functions.values() for statement in _statements(function.body)]
        for module in (shipped, located)
    )
    shapes = [[re.sub(r"[%$][\w$]+", "", str(statement)) for statement in each] for each in (ours, theirs)]
    return {
        ours[first + step].place.line: source_of(theirs[second + step], located)
        for first, second, size in difflib.SequenceMatcher(
            None, shapes[0], shapes[1], autojunk=False
        ).get_matching_blocks()
        for step in range(size)
    }


def _statements(scope: Scope) -> Iterator[Statement]:
    for item in scope.items:
        if isinstance(item, Scope):
            yield from _statements(item)
        elif isinstance(item, Statement):
            yield item
