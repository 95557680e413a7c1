"""The recording file: one launch a line, each line whole in itself, so that files merge by concatenation."""

import functools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_build.project.types import resolve_type
from strata_build.project.validation import validate
from strata_kernels.format.signature import Spec, canonical, leaves
from strata_kernels.interop.capture import FORMAT, SIGNATURE

SCHEMA = Path(__file__).with_name("recording.schema.json")


@dataclass(frozen=True)
class Launch:
    function: str
    archs: frozenset[str]
    signature: dict[str, Spec]
    constants: dict[str, Any]
    key: dict[str, Any]
    configs: list[dict[str, Any]]
    origin: str  # file and line
    settings: dict[str, str] | None = None  # Triton's; format 1 does not tell
    site: str = ""
    grid: frozenset[str] = frozenset()  # the constants that its grid function read

    @functools.cached_property
    def identity(self) -> str:
        return canonical([self.function, self.constants, self.key, self.signature, self.configs, self.settings])

    def candidates(self) -> Iterator[tuple[dict[str, Any], dict[str, Spec]]]:
        """Each config with its signature, which a config's pre_hook or inner heuristics may have changed."""
        for config in self.configs:
            settings = {name: value for name, value in config.items() if name != SIGNATURE}
            yield settings, self.signature | config.get(SIGNATURE, {})

    @property
    def free(self) -> frozenset[str]:
        """The constants that may have other values: its grid follows them, or its autotuner tries several."""
        first, *others = self.configs
        return self.grid | {name for other in others for name in other if other[name] != first.get(name)}

    def line(self) -> str:
        archs = sorted(self.archs, key=lambda name: int(name[2:]))
        row = {
            "format": 1 if self.settings is None else FORMAT,
            "function": self.function,
            "archs": archs,
            "constants": self.constants,
        }
        row |= {"key": self.key, "signature": self.signature, "configs": self.configs}
        row |= {} if self.settings is None else {"settings": self.settings}
        return json.dumps(row | ({"site": self.site, "grid": sorted(self.grid)} if self.site else {}))


def read_launches(paths: Iterable[Path]) -> list[Launch]:
    return merge(
        _parse(line, f"{path}:{number}")
        for path in paths
        for number, line in enumerate(read_text(path).split("\n"), start=1)
        if line.strip()
    )


def merge(launches: Iterable[Launch]) -> list[Launch]:
    """Sorted, with each launch once and all its archs."""
    merged: dict[str, Launch] = {}
    for launch in launches:
        earlier = merged.get(launch.identity)
        merged[launch.identity] = _joined(earlier, launch) if earlier else launch
    # Recording a launch again supersedes its line of format 1, for those archs.
    for launch in list(merged.values()):
        if launch.settings is not None and (old := merged.get(replace(launch, settings=None).identity)):
            merged[old.identity] = replace(old, archs=old.archs - launch.archs)
    return [merged[identity] for identity in sorted(merged) if merged[identity].archs]


def _joined(earlier: Launch, later: Launch) -> Launch:
    """One variant serves both, so its tile can change only as far as both grids follow."""
    grids = [each.grid for each in (earlier, later) if each.site] or [frozenset()]
    return replace(
        earlier, archs=earlier.archs | later.archs, site=later.site or earlier.site, grid=grids[0] & grids[-1]
    )


def _parse(line: str, origin: str) -> Launch:
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        raise InputError(f"{origin}: this is a merge conflict's marker. Delete the markers, and keep both sides.")
    try:
        # Concatenated files keep each one's byte-order mark.
        row = json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not a line of JSON ({error}). Delete the line, or record again.") from None
    validate(row, SCHEMA, origin)
    launch = Launch(
        row["function"],
        frozenset(row["archs"]),
        row["signature"],
        row["constants"],
        row.get("key", {}),
        row["configs"],
        origin,
        row.get("settings"),
        row.get("site", ""),
        frozenset(row.get("grid", ())),
    )
    changed = [config[SIGNATURE] for config in launch.configs if SIGNATURE in config]
    for name, spec in (item for signature in (launch.signature, *changed) for item in signature.items()):
        if not all(map(_is_spec, leaves(spec))):
            raise InputError(f"{origin}: signature.{name}: {json.dumps(spec)[:80]} is not a type. Record again.")
    return launch


def _is_spec(leaf: Any) -> bool:
    if not isinstance(leaf, str):
        if isinstance(leaf, dict) and sorted(leaf) == ["descriptor", "layout"]:
            return _is_spec(leaf["descriptor"])
        return isinstance(leaf, dict) and list(leaf) == ["const"]
    try:
        return resolve_type(leaf, {}, {}) == leaf
    except ValueError:
        return False
