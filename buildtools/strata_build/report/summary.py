"""A report as a GitHub job summary."""

import re

from strata_build.report import tables
from strata_build.report.model import Report
from strata_kernels.audit.text import printable

# GitHub drops a step's summary that passes 1 MiB.
MAX_BYTES = 1_000_000
_CUT = "The rest is too long for a job summary. The HTML page and the JSON have all of it.\n"


def as_markdown(report: Report, max_bytes: int = MAX_BYTES) -> str:
    """The most important parts come first, since the last may be cut."""
    parts = [f"## {_text(report.project)} {_text(report.version)}\n", f"**{_text(tables.verdict(report))}**\n"]
    parts += [f"- {_text(line)}\n" for line in (*report.failures, *report.remarks)]
    parts += [_table(tables.overview(report)), f"{_text(tables.LEGEND)}\n"]
    if report.omissions:
        parts.append(_table(tables.omissions(report)))
    for what, table in (("kernels", tables.kernels_of), ("variants", tables.variants_of)):
        parts += [
            f"<details><summary>{cell.cell}: {what}, for {_text(cell.hosts)}</summary>\n\n"
            f"{_table(table(cell))}\n</details>\n"
            for cell in report.cells
        ]
    kept: list[str] = []
    room = max_bytes - len(_CUT) - 1
    for part in parts:
        if (room := room - len(part.encode()) - 1) < 0:
            return "\n".join([*kept, _CUT])
        kept.append(part)
    return "\n".join(kept)


def _text(text: str) -> str:
    """Markdown takes any punctuation literally after a backslash."""
    return re.sub(r"[\\`*_\[\]<>|&~$#!:@]", r"\\\g<0>", printable(" ".join(text.split())))


def _table(table: tables.Table) -> str:
    titles, *rows = ([_text(text) for text in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))
