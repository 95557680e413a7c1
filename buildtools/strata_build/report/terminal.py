"""A report for the terminal."""

from strata_build.execution.sizes import show_size
from strata_build.report import tables
from strata_build.report.model import Report
from strata_kernels.audit.text import printable


def as_text(report: Report, *, variants: bool) -> str:
    (corner, *cells), *rows = tables.overview(report)
    # A cell's name takes two lines, so that every cell fits across a wide terminal.
    archs, cudas = zip(*(cell.split("-") for cell in cells), strict=True)
    parts = [
        f"{report.project} {report.version}",
        f"{_table([['', *archs], [corner, *cudas], *rows])}\n{tables.LEGEND}",
    ]
    for cell in report.cells:
        title = f"{cell.cell} ({cell.family}, {show_size(cell.size)}) for {cell.hosts}"
        parts.append(f"{title}\n{_table(tables.kernels_of(cell), '  ')}")
        if variants:
            parts.append(_table(tables.variants_of(cell), "  "))
            if len(blocks := tables.blocks_of(cell)) > 1:
                parts.append(_table(blocks, "  "))
    if report.omissions:
        parts.append(_table(tables.omissions(report)))
    ending = [*report.remarks, tables.verdict(report), *(f"- {failure}" for failure in report.failures)]
    return "\n\n".join([*parts, "\n".join(map(printable, ending))])


def _table(table: tables.Table, indent: str = "") -> str:
    rows = [[printable(" ".join(text.split())) for text in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)
