"""Leaves the files that a command would have, and a note of how each object was made, for the link that follows."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any

from strata_kernels.format.digests import digest_of_file
from strata_kernels.interop.compilers.commands import Command, escaped
from strata_matrix.tuples import NamedTuple


def write_output(command: Command, data: bytes, read: Iterable[str]) -> None:
    """A program's own cache takes the files that were `read` from the dependency file."""
    if depfile := command.depfile:
        paths = [escaped(path) for path in dict.fromkeys([*command.sources, *read])]
        rules = [f"{depfile.target}: " + " \\\n  ".join(paths)]
        rules += [f"{path}:" for path in paths[1:]] if depfile.has_phony_rules else []
        with open(depfile.path, "wb") as file:
            file.write(os.fsencode("\n".join([*rules, ""])))
    is_library = command.product == "library"
    if is_library and os.path.isfile(command.output):
        os.unlink(command.output)  # as a linker does, since a process may have it mapped
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    with open(os.open(command.output, flags, 0o777 if is_library else 0o666), "wb") as file:
        file.write(data)


class ObjectNote(NamedTuple):
    """How an object was made."""

    sha256: str
    script: str
    words: list[str]
    folder: str
    source: str  # its hash then
    is_served: bool = False
    recorded: Any = None  # the compile as a recording holds it, since its source may be gone by the link


class Notes:
    """With no folder, each note lies beside its object, and goes when that does."""

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder

    def keep(self, path: str, note: ObjectNote) -> None:
        with contextlib.suppress(OSError), open(self._place(path, note.sha256), "w", encoding="utf-8") as file:
            json.dump(note, file)

    def about(self, path: str) -> ObjectNote | None:
        try:
            sha256 = digest_of_file(path)
            with open(self._place(path, sha256), "rb") as file:
                note = ObjectNote(*json.load(file))
        except (OSError, ValueError, TypeError):
            return None
        return note if note.sha256 == sha256 else None

    def _place(self, path: str, sha256: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(self._folder, sha256) if self._folder else os.path.join(folder, f".{name}.strata")
