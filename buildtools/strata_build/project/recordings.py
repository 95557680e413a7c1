"""Reads recordings, and merges their lines."""

import base64
import functools
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_build.project.types import resolve_type
from strata_build.project.validation import validate
from strata_kernels.format.entries import label
from strata_kernels.format.recording import (
    COMPILED_SOURCES,
    SIGNATURE,
    CompiledSource,
    ExtensionCall,
    InductorNote,
    Launch,
    Line,
    RecordedConfig,
)
from strata_kernels.format.signature import Json, Signature, leaves, parse_signature

SCHEMA = Path(__file__).with_name("recording.schema.json")
NOTE_SCHEMA = SCHEMA.with_name("inductor.schema.json")
_Line = TypeVar("_Line", bound=Line)
_Row = TypeVar("_Row", InductorNote, CompiledSource)


@dataclass(frozen=True)
class Recording:
    lines: tuple[Line, ...] = ()

    @classmethod
    def merged(cls, lines: Iterable[Line]) -> "Recording":
        """Sorted, with each line once and all its archs."""
        whole = cls(tuple(lines))
        sources = (line for kind in COMPILED_SOURCES for line in _without_parts(_distinct(whole.of(kind))))
        return cls((*merge(whole.launches), *_distinct(whole.notes), *sources))

    def of(self, kind: type[_Line]) -> tuple[_Line, ...]:
        return tuple(line for line in self.lines if isinstance(line, kind))

    @functools.cached_property
    def launches(self) -> tuple[Launch, ...]:
        return self.of(Launch)

    @property
    def notes(self) -> tuple[InductorNote, ...]:
        return self.of(InductorNote)

    @property
    def extensions(self) -> tuple[ExtensionCall, ...]:
        return self.of(ExtensionCall)

    @property
    def compiled_sources(self) -> tuple[CompiledSource, ...]:
        return self.of(CompiledSource)

    @property
    def has_kernels(self) -> bool:
        return bool(self.launches or self.compiled_sources)

    def __or__(self, other: "Recording") -> "Recording":
        return Recording.merged([*self.lines, *other.lines])

    def without(self, archs: set[str]) -> "Recording":
        return Recording(tuple(replace(each, archs=each.archs - archs) for each in self.lines if each.archs - archs))

    def lacking(self, other: "Recording") -> list[str]:
        """A description of each of the other's lines that this one does not hold for all its archs."""
        held = {row.merge_key: row.archs for row in self.lines}
        absent = ((row, row.archs - held.get(row.merge_key, frozenset())) for row in other.lines)
        return [f"{_described(row)} for {' '.join(sorted(archs))}" for row, archs in absent if archs]

    def text(self) -> str:
        return "".join(f"{row.line()}\n" for row in self.lines)


def _described(row: Line) -> str:
    if isinstance(row, Launch):
        return label(row.function, row.constants)
    return row.subject if isinstance(row, CompiledSource) else f"a {row.part} of torch.compile's"


def _distinct(rows: Iterable[_Row]) -> tuple[_Row, ...]:
    """A row may differ each time that it is made, and the later one is kept."""
    found: dict[tuple[str, ...], _Row] = {}
    for row in rows:
        earlier = found.get(row.merge_key, row)
        found[row.merge_key] = replace(row, archs=earlier.archs | row.archs)
    return tuple(map(found.__getitem__, sorted(found)))


def _without_parts(rows: tuple[CompiledSource, ...]) -> Iterator[CompiledSource]:
    covered: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for row in rows:
        for part in row.parts:
            covered[part] |= row.archs
    return (replace(row, archs=archs) for row in rows if (archs := row.archs - covered[row.merge_key]))


def read_recording(paths: Iterable[Path]) -> Recording:
    return Recording.merged(
        _parse(line, f"{path}:{number}")
        for path in paths
        for number, line in enumerate(read_text(path).split("\n"), start=1)
        if line.strip()
    )


def is_recording(path: Path) -> bool:
    """By its first bytes, since a project's other JSON Lines files may be large."""
    if not path.is_file():
        return False
    marks = "|".join(["function", "archs", *(kind.MARK for kind in COMPILED_SOURCES)])
    with path.open("rb") as file:
        return bool(re.match(rf'\W*format": \d+, "({marks})"'.encode(), file.read(100)))


def merge(launches: Iterable[Launch]) -> list[Launch]:
    """Sorted, with each launch once and all its archs."""
    merged: dict[str, Launch] = {}
    for launch in launches:
        earlier = merged.get(launch.merge_key)
        merged[launch.merge_key] = _joined(earlier, launch) if earlier else launch
    # Recording a launch again supersedes its line of format 1, for those archs.
    for launch in list(merged.values()):
        if launch.settings is not None and (old := merged.get(replace(launch, settings=None).merge_key)):
            merged[old.merge_key] = replace(old, archs=old.archs - launch.archs)
    return [merged[merge_key] for merge_key in sorted(merged) if merged[merge_key].archs]


def _joined(earlier: Launch, later: Launch) -> Launch:
    """One variant serves both, so its tile can change only as far as both grids follow."""
    grids = [each.grid for each in (earlier, later) if each.site] or [frozenset()]
    return replace(
        earlier, archs=earlier.archs | later.archs, site=later.site or earlier.site, grid=grids[0] & grids[-1]
    )


def _parse(line: str, origin: str) -> Line:
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        raise InputError(f"{origin}: this is a merge conflict's marker. Delete the markers, and keep both sides.")
    try:
        # Concatenated files keep each one's byte-order mark.
        row = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not a line of JSON ({error}). Delete the line, or record again.") from None
    if isinstance(row, dict) and "inductor" in row:
        parsed: Line = _parse_note(row, origin)
    elif kind := next((each for each in COMPILED_SOURCES if isinstance(row, dict) and each.MARK in row), None):
        validate(row, SCHEMA.with_name(kind.SCHEMA), origin)
        parsed = kind.from_row(row)
    else:
        parsed = _parse_launch(row, origin)
    return replace(parsed, archs=frozenset(row["archs"]), origin=origin)


def _parse_launch(row: Json, origin: str) -> Launch:
    def checked(written: Json) -> Signature:
        for name, spec in written.items():
            if not all(map(_is_spec, leaves(spec))):
                raise InputError(f"{origin}: signature.{name}: {json.dumps(spec)[:80]} is not a type. Record again.")
        return parse_signature(written)

    validate(row, SCHEMA, origin)
    signature = checked(row["signature"])
    types = [checked(config.pop(SIGNATURE, {})) for config in row["configs"]]
    return Launch(
        function=row["function"],
        signature=signature,
        constants=row["constants"],
        configs=tuple(map(RecordedConfig, row["configs"], types)),
        settings=row.get("settings"),
        key=row.get("key", {}),
        made=row.get("made", {}),
        site=row.get("site", ""),
        grid=frozenset(row.get("grid", ())),
    )


def _parse_note(row: Json, origin: str) -> InductorNote:
    validate(row, NOTE_SCHEMA, origin)
    try:
        data = base64.b64decode(row["data"], validate=True)
        zlib.decompress(data or zlib.compress(b""))
    except (ValueError, zlib.error):
        raise InputError(f"{origin}: its data is damaged. Delete the line, and record again.") from None
    return InductorNote(row["inductor"], row["name"], row["guards"], row["torch"], data)


def _is_spec(leaf: Any) -> bool:
    if not isinstance(leaf, str):
        if isinstance(leaf, dict) and sorted(leaf) == ["descriptor", "layout"]:
            return _is_spec(leaf["descriptor"])
        return isinstance(leaf, dict) and list(leaf) == ["const"]
    try:
        return resolve_type(leaf, {}, {}) == leaf
    except ValueError:
        return False
