"""Finds a project's settings, which are a strata.toml or the [tool.strata] of a pyproject.toml."""

import re
import tomllib
from pathlib import Path

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_kernels.format.signature import Json

OWN_FILE = "strata.toml"
PYPROJECT = "pyproject.toml"


def find_settings(location: Path) -> Path | None:
    """`location` is a project's folder, or the file itself. Raises InputError if the folder has both."""
    location = location.absolute()
    folder = location.parent if location.is_file() else location
    if location.is_file() and location.name not in (OWN_FILE, PYPROJECT):
        return location
    own, pyproject = folder / OWN_FILE, folder / PYPROJECT
    if not own.is_file():
        return pyproject if _has_table(pyproject) else None
    try:
        has_both = _has_table(pyproject)
    except InputError:
        has_both = False  # a file that is not ours to read
    if has_both:
        raise InputError(
            f"{folder} has both a {OWN_FILE} and a [tool.strata] in its {PYPROJECT}. Move the settings into one of "
            "them, and delete the other."
        )
    return own


def read_toml(file: Path) -> Json:
    text = read_text(file)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Escaped, so that a curly quote or a no-break space can be seen.
        lines = [ascii(text.split("\n")[int(number) - 1][:100]) for number in re.findall(r"at line (\d+)", str(error))]
        raise InputError(" ".join([f"{file} is not valid TOML: {error}.", *lines])) from None


def table_at(document: Json, path: str) -> Json:
    """The table with this dotted name, or an empty one."""
    for name in path.split("."):
        document = document[name] if isinstance(document.get(name), dict) else {}
    return document


def key_prefix(file: Path) -> str:
    """What the file puts before each of our keys."""
    return "tool.strata." if file.name == PYPROJECT else ""


def _has_table(pyproject: Path) -> bool:
    """A file that never names us may be as broken as it likes. One in UTF-16 is read, so as to be refused."""
    names_us = pyproject.is_file() and b"strata" in pyproject.read_bytes().replace(b"\0", b"")
    return names_us and "strata" in table_at(read_toml(pyproject), "tool")
