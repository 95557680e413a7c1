"""Compiler bugs that give wrong numbers with no warning, and the remedy for each."""

from typing import NamedTuple

from strata_matrix.cells import DATA, Arch, Cell, Version


class CompilerBug(NamedTuple):
    name: str
    tool: str  # "ptxas" or "triton"
    fixed_in: Version
    feature: str  # of the archs that it touches
    lowering: str  # what avoids it, where the tool cannot be replaced
    effect: str


def bugs_of(tool: str, version: Version, arch: Arch) -> list[CompilerBug]:
    known = (CompilerBug(**row | {"fixed_in": Version.parse(row["fixed_in"])}) for row in DATA["compiler_bugs"])
    return [bug for bug in known if bug.tool == tool and version < bug.fixed_in and bug.feature in arch.features]


def fixed_ptxas(cell: Cell) -> Version | None:
    """A later ptxas of the cell's CUDA major, where the cell's own has a bug on this arch."""
    later = next(row.get("fixed_ptxas") for row in DATA["cuda"] if row["version"] == str(cell.cuda.version))
    return Version.parse(later) if later and bugs_of("ptxas", cell.cuda.version, cell.arch) else None
