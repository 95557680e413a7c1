"""What a check reports."""

from typing import Literal, NamedTuple

# A problem stops kernels from running. A warning costs speed or an optional feature.
Level = Literal["ok", "note", "warning", "problem"]


class Fix(NamedTuple):
    purpose: str
    command: str | None = None  # None where no one command does it, as for a driver


class Finding(NamedTuple):
    level: Level
    topic: str
    text: str
    fix: Fix | None = None
    details: tuple[str, ...] = ()
