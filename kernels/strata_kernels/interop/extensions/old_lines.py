"""Cleans an extension's line from an earlier release's recording, which may hold the recorder's paths."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from strata_kernels.format.recording import ExtensionCall
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.extensions.describing import place_of_folder, refuse_paths
from strata_kernels.interop.extensions.links import Links, words_of
from strata_kernels.interop.extensions.private import (
    NVCC_VARIABLES,
    private_variable,
    without_line_paths,
    without_paths_in_comments,
)


def cleaned_line(call: ExtensionCall, project: Path) -> ExtensionCall:
    """The line as a recording may hold it. Raises NotAValueError, with the reason, if it has to be dropped."""
    call = relinked_line(call, project)
    if any(isinstance(place, str) and os.path.isabs(place) for place in call.folders):
        raise NotAValueError("one of its flags names a folder outside the project")
    # A line does not say which flags came from the environment. The same variable is likely to be set again.
    given = {name: words_of([os.environ.get(name, "")]) for name in NVCC_VARIABLES}
    recorded = {name: [flag for flag in flags if flag in call.flags] for name, flags in given.items()}
    if variable := private_variable(recorded, _sources(call, project)):
        raise NotAValueError(f"it holds text from {variable}")
    return call


def relinked_line(call: ExtensionCall, project: Path) -> ExtensionCall:
    """The line as a build takes it: only its folders may be absolute. Raises NotAValueError if it cannot be built."""
    links = _RecordedLinks(call, project.resolve())
    flags, host_flags = links.wrapped(call.flags), links.wrapped(call.host_flags)
    texts = {name: without_paths_in_comments(without_line_paths(text)) for name, text in call.texts.items()}
    call = replace(call, flags=flags, host_flags=host_flags, texts=texts)
    call = replace(call, folders=links.places, include=links.include, forced=links.forced)
    refuse_paths(call)
    return call


def _sources(call: ExtensionCall, project: Path) -> list[str]:
    texts = [*call.texts.values(), *call.embedded.values()]
    for link, _, name in (source.partition("/") for source in call.sources if source not in call.texts):
        place = call.folders[int(link.removeprefix("folder"))]
        if isinstance(place, str) and (project / place / name).is_file():
            texts.append(os.fsdecode((project / place / name).read_bytes()))
    return texts


class _RecordedLinks(Links):
    """Adds to the folders that a line has already."""

    def __init__(self, call: ExtensionCall, project: Path) -> None:
        super().__init__()
        self._project = project
        self.places: list[Any] = list(call.folders)
        self.include, self.forced = list(call.include), list(call.forced)

    def link(self, folder: str) -> str:
        real = Path(folder).resolve()
        place = place_of_folder(real, self._project) or str(real)
        if place not in self.places:
            self.places.append(place)
        return f"folder{self.places.index(place)}"

    def is_link(self, path: str) -> bool:
        return path in self.include or path in self.forced

    def exists(self, folder: str) -> bool:
        if not os.path.isdir(folder):
            raise NotAValueError("one of its flags names a folder of the machine that recorded it")
        return True
