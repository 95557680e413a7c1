"""Takes out of a recording what earlier releases kept of the machine that made it."""

from pathlib import Path
from typing import NamedTuple

from strata_build.project.recordings import Recording
from strata_kernels.format.recording import ExtensionCall, InductorNote, Launch, Line
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.extensions.old_lines import cleaned_line

OLD_GRAPHS = (
    "torch.compile graphs that an earlier release recorded. Those hold paths, lines of source, and the value of "
    "every environment variable with TORCH, TRITON, DYNAMO or INDUCTOR in its name. If you have shared the file or "
    "its wheels, rotate any secret that was in such a variable."
)


class Cleaned(NamedTuple):
    recording: Recording
    warnings: list[str]


def cleaned(recording: Recording, project_folder: Path) -> Cleaned:
    warnings = []
    lines: list[Line] = []
    for line in recording.lines:
        if isinstance(line, InductorNote) and line.is_unproved:
            warnings.append(f"The recording no longer holds the {OLD_GRAPHS}")
        elif isinstance(line, ExtensionCall):
            try:
                lines.append(cleaned_line(line, project_folder))
            except NotAValueError as error:
                warnings.append(f"An earlier line of the extension {line.name} is dropped, because {error}.")
        else:
            lines.append(line.public() if isinstance(line, Launch) else line)
    return Cleaned(Recording.merged(lines), list(dict.fromkeys(warnings)))
