"""A report for the terminal, as a GitHub job summary, and as an HTML page."""

import re
from pathlib import Path

import jinja2

from strata_build.report import tables
from strata_build.report.model import Report
from strata_kernels.audit.text import printable
from strata_kernels.format.entries import show_values
from strata_kernels.format.sizes import show_size
from strata_kernels.lowering.gates import HEAVY_SPILLS

# GitHub drops a step's summary that passes 1 MiB.
MAX_BYTES = 1_000_000
_CUT = "The rest is too long for a job summary. The HTML page and the JSON have all of it.\n"


def as_text(report: Report, *, variants: bool) -> str:
    (corner, *cells), *rows = tables.overview(report)
    # A cell's name takes two lines, so that every cell fits across a wide terminal.
    archs, cudas = zip(*(cell.split("-") for cell in cells), strict=True)
    parts = [
        f"{report.project} {report.version}",
        f"{_text_table([['', *archs], [corner, *cudas], *rows])}\n{tables.LEGEND}",
    ]
    for cell in report.cells:
        title = f"{cell.cell} ({cell.family}, {show_size(cell.size)}) for {cell.hosts}"
        parts.append(f"{title}\n{_text_table(tables.kernels_of(cell), '  ')}")
        if variants:
            parts.append(_text_table(tables.variants_of(cell), "  "))
            if len(blocks := tables.blocks_of(cell)) > 1:
                parts.append(_text_table(blocks, "  "))
    if report.omissions:
        parts.append(_text_table(tables.omissions(report)))
    ending = [*report.warnings, tables.verdict(report), *(f"- {failure}" for failure in report.failures)]
    return "\n\n".join([*parts, "\n".join(map(printable, ending))])


def _text_table(table: tables.Table, indent: str = "") -> str:
    rows = [[printable(" ".join(text.split())) for text in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


def as_markdown(report: Report, max_bytes: int = MAX_BYTES) -> str:
    """The most important parts come first, since the last may be cut."""
    parts = [f"## {_escaped(report.project)} {_escaped(report.version)}\n", f"**{_escaped(tables.verdict(report))}**\n"]
    parts += [f"- {_escaped(line)}\n" for line in (*report.failures, *report.warnings)]
    parts += [_markdown_table(tables.overview(report)), f"{_escaped(tables.LEGEND)}\n"]
    if report.omissions:
        parts.append(_markdown_table(tables.omissions(report)))
    for what, table in (("kernels", tables.kernels_of), ("variants", tables.variants_of)):
        parts += [
            f"<details><summary>{cell.cell}: {what}, for {_escaped(cell.hosts)}</summary>\n\n"
            f"{_markdown_table(table(cell))}\n</details>\n"
            for cell in report.cells
        ]
    kept: list[str] = []
    room = max_bytes - len(_CUT) - 1
    for part in parts:
        if (room := room - len(part.encode()) - 1) < 0:
            return "\n".join([*kept, _CUT])
        kept.append(part)
    return "\n".join(kept)


def _escaped(text: str) -> str:
    """Markdown takes any punctuation literally after a backslash."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", printable(" ".join(text.split())))


def _markdown_table(table: tables.Table) -> str:
    titles, *rows = ([_escaped(text) for text in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))


def as_html(report: Report) -> str:
    """One page, with no script and no request to anywhere."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=show_size, values=show_values, shared_use=tables.shared_use)
    page = environment.get_template("page.html")
    return page.render(report=report, verdict=tables.verdict(report), heavy_spills=HEAVY_SPILLS)
