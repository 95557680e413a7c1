"""Keeps each live launch as a line of a recording, so that the cache can be exported as a project."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from strata_kernels.format.signature import Json, NotAValueError, reference_to, triton_kind
from strata_kernels.live.images import Live
from strata_kernels.live.wanted import Wanted
from strata_kernels.runtime.local_cache import CacheEntry
from strata_matrix.tuples import NamedTuple

if TYPE_CHECKING:
    from strata_kernels.format.recording import Launch
    from strata_kernels.format.tuning import Winner

KIND = "launch"
_PART = "launch.json"


class Note(NamedTuple):
    function: str
    arch: str
    parameters: list[str]
    import_paths: list[str]  # where its modules were found, unless they are installed
    line: str = ""
    winner: Json | None = None  # a row of a tuning file
    problem: str = ""  # why it has no line

    @classmethod
    def of(cls, entry: CacheEntry) -> Note:
        return cls(*json.loads(entry.read(_PART)))


def keep_note(live: Live, wanted: Wanted, describe: Callable[[], tuple[Launch, Winner | None]], *facts: object) -> None:
    """`facts` tell apart the launches that share an image."""
    function = reference_to(wanted.kernel)
    key = live.key(KIND, wanted.device, function, wanted.proof, repr(facts))
    if live.cache.touch(key):
        return
    from dataclasses import replace

    note = Note(function, live.arch_on(wanted.device).name, wanted.kernel.arg_names, _import_paths(wanted))
    try:
        launch, winner = describe()
        line = replace(launch, archs=frozenset({note.arch})).public().line()
        note = note._replace(line=line, winner=winner.as_json() if winner else None)
    except (NotAValueError, OSError, SyntaxError) as error:  # its file may have been edited since it was imported
        note = note._replace(problem=str(error))
    live.cache.put(key, {_PART: json.dumps(note).encode()})


def _import_paths(wanted: Wanted) -> list[str]:
    files = [
        os.path.abspath(each.fn.__code__.co_filename) for each in (wanted.kernel, *wanted.passed) if triton_kind(each)
    ]
    bases = sorted(map(os.path.abspath, sys.path), key=len, reverse=True)
    nearest = {next((base for base in bases if file.startswith(base + os.sep)), None) for file in files}
    return sorted(base for base in nearest if base and not base.endswith(("site-packages", "dist-packages")))
