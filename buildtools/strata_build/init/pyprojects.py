"""Adds our table and a library's extras to its pyproject.toml, and leaves every other byte as it is."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from strata_build.errors import InputError
from strata_build.project.files import table_at
from strata_build.project.toml_text import toml_table

_EXTRAS = "optional-dependencies"


def with_settings(file: Path, tables: str, extras: dict[str, str]) -> bytes:
    """`extras` has one requirement to add to each."""
    data = file.read_bytes()
    text = data.decode("utf-8-sig")
    newline = "\r\n" if "\r\n" in text else "\n"
    try:
        edited = _with_extras(text, extras, newline) if extras else text
        edited = _appended(edited, tables, newline)
        tomllib.loads(edited)
    except (TOMLKitError, tomllib.TOMLDecodeError, AttributeError, TypeError) as error:
        raise InputError(
            f"{file} has a form that init cannot add to ({error}). Add this yourself:\n\n{tables}"
        ) from None
    return (codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b"") + edited.encode()


def _appended(text: str, tables: str, newline: str) -> str:
    gap = "" if text.endswith(2 * newline) else newline if text.endswith("\n") else 2 * newline
    return text + gap + tables.replace("\n", newline)


def _with_extras(text: str, extras: dict[str, str], newline: str) -> str:
    if _EXTRAS not in table_at(tomllib.loads(text), "project"):
        return _appended(
            text, toml_table(f"project.{_EXTRAS}", {name: [each] for name, each in extras.items()}), newline
        )
    document: Any = tomlkit.parse(text)
    listed = document["project"][_EXTRAS]
    for name, requirement in extras.items():
        if name not in listed:
            item = tomlkit.item([requirement])
            item.trivia.trail = newline
            listed[name] = item
        elif requirement not in listed[name]:
            listed[name].append(requirement)
    return str(document.as_string())
