"""Describes a command as a line of a recording, with no path or environment value of this machine."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from strata_kernels.format.compiler_runs import path_of
from strata_kernels.format.digests import digest_of_file
from strata_kernels.format.recording import CompilerRun, Folder, RecordedCompile, RecordedLink
from strata_kernels.format.signature import NotAValueError
from strata_kernels.format.sources import SourceReader, Sources, names_in
from strata_kernels.interop.compilers.commands import Command, read_command
from strata_kernels.interop.compilers.outputs import Notes
from strata_kernels.interop.compilers.steps import Compile, link_flags, public_text
from strata_kernels.interop.extensions.describing import embed
from strata_kernels.interop.extensions.hidden_headers import standard_names
from strata_kernels.interop.extensions.links import words_of
from strata_kernels.interop.extensions.private import (
    NVCC_VARIABLES,
    holds_private_path,
    path_in_flags,
    private_variable,
)
from strata_kernels.interop.toolchain_folders import is_toolchains
from strata_kernels.interop.toolkit import tool_of
from strata_matrix import CUDAS

SYSTEM_LIBRARIES = ("m", "dl", "rt", "pthread", "c", "stdc++", "cudadevrt", "cudart_static")
# A macro's text, or a long word. Programs generate code from shorter ones, such as a type's name.
_MAY_BE_PRIVATE = re.compile(r"-D\w+=.*[^\d].*|.{16,}")


class Describer:
    """Its methods raise NotAValueError for a command that a line could not hold truly, or not without a leak."""

    def __init__(self, notes: Notes, project: str | None = None, since: float = math.inf) -> None:
        """A file that was written `since` then is generated, wherever it lies. With no project, only packages count."""
        self._project = project
        self._since = since
        self._notes = notes

    def run_of(self, command: Command) -> CompilerRun:
        if command.product != "library":
            return CompilerRun((self._compile(Compile(command, command.inputs[0])),))
        compiles = (
            self._compile(Compile(command, path)) if path in command.sources else self._object(path)
            for path in command.inputs
        )
        link = RecordedLink(command.tool, link_flags(command), list(self._packaged(command)))
        return CompilerRun(tuple(compiles), link)

    def _object(self, path: str) -> RecordedCompile:
        name = os.path.basename(path)
        if not (note := self._notes.about(path)):
            raise NotAValueError(f"no command that can be recorded made {name}. Empty the program's cache of builds")
        if note.recorded:
            return RecordedCompile(**note.recorded)
        command = read_command(tool_of(note.script), note.words, note.folder, os.environ)
        if digest_of_file(command.inputs[0]) != note.source:
            raise NotAValueError(f"the source of {name} has changed since it was compiled")
        return self._compile(Compile(command, command.inputs[0]))

    def _compile(self, given: Compile) -> RecordedCompile:
        step = given.step
        include = [path_of(link, given.folders) for link in given.include]
        roots = [os.path.split(path_of(file, given.folders)) for file in (f"folder0/{step.name}", *given.forced)]
        own = [folder for folder in include if os.path.isdir(folder) and not is_toolchains(folder)]
        names = [*names_in("\n".join(step.flags)), *standard_names(own)]
        names += [name for option, name in zip(step.flags, step.flags[1:], strict=False) if option == "-include"]
        found = Sources(roots, include, names, SourceReader())
        fresh = [Path(path) for path in found.paths if os.stat(path).st_ctime >= self._since]
        places = [self._place(Path(folder), given.folders, fresh) for folder in given.folders]
        if given.text != public_text(given.original):
            places[0] = None
        embedded = embed(given.folders, places, found, by_nearest=True)
        embedded = {name: os.fsdecode(public_text(os.fsencode(text))) for name, text in embedded.items()}
        if isinstance(places[0], dict) and "embedded" in places[0]:
            embedded[f"{places[0]['embedded']}/{step.name}"] = os.fsdecode(given.text)
        _refuse_leaks(given, embedded, [os.fsdecode(file.data) for file in found.files])
        folders = [place for place in places if place]
        return RecordedCompile(
            step.tool, step.product, step.name, list(step.flags), folders, given.include, given.forced, embedded
        )

    def _place(self, folder: Path, folders: list[str], fresh: list[Path]) -> Folder | None:
        """Where another machine finds the folder, or None if its files must go into the recording."""
        for path in fresh:
            if str(folder) == max((each for each in folders if path.is_relative_to(each)), key=len, default=""):
                return None
        homes = [each for each in (folder, *folder.parents) if each.name.isidentifier()]
        for home in homes:
            if home.parent.name.endswith("-packages"):
                return {"package": home.name, "path": folder.relative_to(home).as_posix()}
        if self._project and folder.is_relative_to(self._project):
            return folder.relative_to(self._project).as_posix()
        # An editable install is the outermost folder that is a package.
        packages = [home for home in homes if (home / "__init__.py").is_file()]
        return {"package": packages[-1].name, "path": folder.relative_to(packages[-1]).as_posix()} if packages else None

    def _packaged(self, command: Command) -> Iterator[dict[str, str]]:
        for name in dict.fromkeys(command.libraries):
            if name in SYSTEM_LIBRARIES or any(name in cuda.libraries for cuda in CUDAS):
                continue
            files = (Path(folder).resolve() / f"lib{name}.so" for folder in command.library_folders)
            file = next(filter(Path.exists, files), None)
            place = self._place(file.parent, [], []) if file else None
            if not (file and isinstance(place, dict)):
                raise NotAValueError(f"it links {name}, which is no shared library of CUDA's or of a Python package's")
            yield place | {"path": f"{place['path']}/{file.name}"}


def _refuse_leaks(given: Compile, embedded: dict[str, str], sources: list[str]) -> None:
    """The reason leaves the value out."""
    flags = [*given.step.flags]
    if path_in_flags(flags) or holds_private_path("\n".join(flags)):
        raise NotAValueError("one of its flags names a path of the machine that records it")
    for name, text in embedded.items():
        if holds_private_path(text):
            raise NotAValueError(
                f"its source {os.path.basename(name)} holds a path of the machine that records it. Pass the path at "
                "run time, or name an include folder"
            )
    added = {name: words_of([os.environ.get(name, "")]) for name in NVCC_VARIABLES if given.step.tool == "nvcc"}
    added["CXX"] = [word for word in os.environ.get("CXX", "").split() if word.startswith("-") and word in flags]
    kept = "\n".join([*flags, *embedded, *embedded.values()])
    for name, value in os.environ.items():
        if words := [word for word in value.split() if _MAY_BE_PRIVATE.fullmatch(word) and word in kept]:
            added[name] = [*added.get(name, ()), *words]
    if variable := private_variable(added, sources):
        raise NotAValueError(f"it holds text from the variable {variable}, which may be private. Unset that")
