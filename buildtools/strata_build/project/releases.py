"""The releases of torch and Python that a project names for its extensions."""

import re
from collections.abc import Sequence

from strata_matrix import LOCKED_PYTHONS, LOCKED_TORCHES


def torch_releases(written: str | Sequence[str]) -> tuple[str, ...]:
    """Oldest first. "2.12" is each of its patch releases, since they promise no ABI to one another."""
    return _releases("torch", written, LOCKED_TORCHES)


def python_releases(written: str | Sequence[str]) -> tuple[str, ...]:
    return _releases("Python", written, LOCKED_PYTHONS)


def _releases(what: str, written: str | Sequence[str], locked: Sequence[str]) -> tuple[str, ...]:
    found: set[str] = set()
    for word in re.findall(r"[^\s,;]+", written if isinstance(written, str) else " ".join(written)):
        name = word.partition("+")[0]
        matching = {each for each in locked if word == "all" or (f"{each}.".startswith(f"{name}.") and "." in name)}
        if not matching:
            raise ValueError(f"extensions cannot be built for {what} {word}. Choose from: {', '.join(locked)}, or all.")
        found |= matching
    return tuple(each for each in locked if each in found)
