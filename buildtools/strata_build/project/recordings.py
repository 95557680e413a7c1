"""Reads recordings, and merges their lines."""

import base64
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_build.project.types import resolve_type
from strata_build.project.validation import validate
from strata_kernels.format.entries import label
from strata_kernels.format.recording import SIGNATURE, ExtensionCall, InductorNote, Launch, Line, RecordedConfig
from strata_kernels.format.signature import Json, Signature, leaves, parse_signature

SCHEMA = Path(__file__).with_name("recording.schema.json")
NOTE_SCHEMA = SCHEMA.with_name("inductor.schema.json")
EXTENSION_SCHEMA = SCHEMA.with_name("extension.schema.json")
_Row = TypeVar("_Row", InductorNote, ExtensionCall)


@dataclass(frozen=True)
class Recording:
    launches: tuple[Launch, ...] = ()
    notes: tuple[InductorNote, ...] = ()
    extensions: tuple[ExtensionCall, ...] = ()

    @property
    def has_kernels(self) -> bool:
        return bool(self.launches or self.extensions)

    def __or__(self, other: "Recording") -> "Recording":
        return Recording(
            tuple(merge([*self.launches, *other.launches])),
            _distinct([*self.notes, *other.notes]),
            _distinct([*self.extensions, *other.extensions]),
        )

    def without(self, archs: set[str]) -> "Recording":
        def kept(rows: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(replace(each, archs=each.archs - archs) for each in rows if each.archs - archs)

        return Recording(kept(self.launches), kept(self.notes), kept(self.extensions))

    def lacking(self, other: "Recording") -> list[str]:
        """A description of each of the other's lines that this one does not hold for all its archs."""
        held = {row.merge_key: row.archs for row in self._rows}
        absent = ((row, row.archs - held.get(row.merge_key, frozenset())) for row in other._rows)
        return [f"{_described(row)} for {' '.join(sorted(archs))}" for row, archs in absent if archs]

    @property
    def _rows(self) -> tuple[Line, ...]:
        return *self.launches, *self.notes, *self.extensions

    def text(self) -> str:
        return "".join(f"{row.line()}\n" for row in self._rows)


def _described(row: Line) -> str:
    if isinstance(row, Launch):
        return label(row.function, row.constants)
    return f"the extension {row.name}" if isinstance(row, ExtensionCall) else f"a {row.part} of torch.compile's"


def _distinct(rows: list[_Row]) -> tuple[_Row, ...]:
    """A row may differ each time that it is made, and the later one is kept."""
    found: dict[tuple[str, ...], _Row] = {}
    for row in rows:
        earlier = found.get(row.merge_key, row)
        found[row.merge_key] = replace(row, archs=earlier.archs | row.archs)
    return tuple(map(found.__getitem__, sorted(found)))


def read_recording(paths: Iterable[Path]) -> Recording:
    rows = [
        _parse(line, f"{path}:{number}")
        for path in paths
        for number, line in enumerate(read_text(path).split("\n"), start=1)
        if line.strip()
    ]
    return Recording() | Recording(
        tuple(row for row in rows if isinstance(row, Launch)),
        tuple(row for row in rows if isinstance(row, InductorNote)),
        tuple(row for row in rows if isinstance(row, ExtensionCall)),
    )


def is_recording(path: Path) -> bool:
    """By its first bytes, since a project's other JSON Lines files may be large."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'\W*format": \d+, "(function|archs|extension)"', file.read(100)))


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
    elif isinstance(row, dict) and "extension" in row:
        validate(row, EXTENSION_SCHEMA, origin)
        fields = {key: row[key] for key in row if key not in ("format", "extension", "archs")}
        parsed = ExtensionCall(row["extension"], **fields)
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
