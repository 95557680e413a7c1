"""A hash of our own code, so that nothing that an older build of it made is taken for new."""

import functools
import hashlib
import re
from pathlib import Path

import strata_build
import strata_kernels
import strata_matrix

PACKAGES = {module.__name__: Path(module.__path__[0]) for module in (strata_matrix, strata_kernels, strata_build)}
# Imports inside functions count too. Ours are all absolute, and formatted, so text is enough, and quicker than `ast`.
_IMPORT = re.compile(r"^ *(?:import (strata_[\w.]+)|from (strata_[\w.]+) import (\([^)]*\)|.*))", re.MULTILINE)
# These start, install, check or keep things, and decide no stored result. Any other import counts.
_PLUMBING = re.compile(
    r"strata_kernels(\.errors|\.binary.*|\.format\.sizes|\.processes\.(?!forking).*)?"
    r"|strata_build\.(errors|store.*|compilers\.tools|toolchains\.components|execution.*)"
)


@functools.cache
def code_hash(module: str) -> str:
    return hashlib.sha256(repr(sorted(covered_by(module).items())).encode()).hexdigest()


def covered_by(module: str) -> dict[str, str]:
    """The hashes of a module of ours, and of every one that it imports, directly or not, short of plumbing."""
    hashes: dict[str, str] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in hashes and (found := _read(name)):
            hashes[name] = found[0]
            waiting += [each for each in found[1] if not _PLUMBING.fullmatch(each)]
    return hashes


@functools.cache
def _read(module: str) -> tuple[str, list[str]] | None:
    """A module's hash, and the names that it imports. None if the name is not a module of ours."""
    package, *parts = module.split(".")
    if package not in PACKAGES:
        return None
    place = PACKAGES[package].joinpath(*parts)
    if not (file := place / "__init__.py" if place.is_dir() else place.with_suffix(".py")).is_file():
        return None
    source = file.read_text(encoding="utf-8")
    imported = []
    for whole, home, names in _IMPORT.findall(source):
        imported += [whole or home, *(f"{home}.{name}" for name in re.findall(r"\w+", names))]
    return hashlib.sha256(source.encode()).hexdigest(), imported
