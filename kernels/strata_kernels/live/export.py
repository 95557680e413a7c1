"""Turns the local cache into a project, whose wheels then hold what ran here."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from strata_kernels.errors import StrataError
from strata_kernels.format.tuning import Winner, format_winners
from strata_kernels.live.notes import KIND, Note
from strata_kernels.runtime.local_cache import LocalCache


class Exported(NamedTuple):
    kept: list[Note]
    left_out: list[Note]


def export(cache: LocalCache, folder: Path, name: str, prefixes: Sequence[str]) -> Exported:
    """With `prefixes`, only the kernels whose `module:function` starts with one."""
    entries = (cache.peek(file.key) for file in cache.files() if file.key and file.key.startswith(KIND))
    notes = [note for note in map(Note.of, filter(None, entries)) if note.function.startswith(tuple(prefixes) or "")]
    kept = _current([note for note in notes if note.line])
    left_out = [note for note in notes if not note.line]
    if not kept:
        why = "".join(dict.fromkeys(f" {note.function} cannot be: {note.problem}." for note in left_out[:3]))
        raise StrataError(
            f"{cache.folder} holds no launch that can be exported.{why}",
            command="strata-kernels run -- python PROGRAM",
        )
    winners = [Winner.from_json(note.winner) for note in kept if note.winner]
    files = {"launches.jsonl": "".join(sorted({f"{note.line}\n" for note in kept})).encode()}
    files |= {"tuning.json": format_winners(winners)} if winners else {}
    files["strata.toml"] = _project(name, kept, folder, is_tuned=bool(winners))
    if taken := [file for file in files if os.path.lexists(folder / file)]:
        raise StrataError(f"{folder} has a {taken[0]} already. Name a new folder, and merge what you need from there.")
    folder.mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        (folder / file).write_bytes(data)
    return Exported(kept, left_out)


def _current(notes: list[Note]) -> list[Note]:
    """Without the launches of a kernel from before its parameters were last changed. The oldest come first."""

    def origin(note: Note) -> str:
        return json.dumps([note.function, json.loads(note.line).get("made")])

    latest = {origin(note): note.parameters for note in notes}
    return [note for note in notes if note.parameters == latest[origin(note)]]


def _project(name: str, notes: list[Note], folder: Path, *, is_tuned: bool) -> bytes:
    paths = {
        os.path.relpath(path, folder.resolve()) for note in notes for path in note.import_paths if os.path.isdir(path)
    }
    table = {
        "name": name,
        "version": "0.1.0",
        "archs": sorted({note.arch for note in notes}, key=lambda arch: int(arch[2:])),
        "launches": ["launches.jsonl"],
        "tuning": ["tuning.json"] if is_tuned else [],
        "import-paths": sorted(paths - {"."}),
    }
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items() if value)
    return "".join(["[cache]\n", *lines]).encode()
