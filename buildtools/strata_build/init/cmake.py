"""Turns the Python extensions in CMake's compile_commands.json into tables of a project's settings."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from strata_build.errors import InputError
from strata_build.init.extension_tables import FoundExtensions, GivenExtension, table_for
from strata_build.project.text import read_text

_USUAL_PLACES = ("", "build*/", "build*/*/", "_skbuild/*/cmake-build/")
_TARGET = re.compile(r"CMakeFiles/([^/]+)\.dir/")
_MODULE = re.compile(r"\b(?:PyInit_|(?:PYBIND11|NB)_MODULE\s*\(\s*)(\w+)")
_TAKES_A_FILE = ("-o", "-c", "-x", "-MT", "-MF")
_CMAKES_OWN = re.compile(
    r"-forward-unknown-to-host-compiler|-MM?D|(-Xcompiler=)?-fPIC|-D\w+_EXPORTS|-g|(-Xcompiler=)?-f(no-fat-)?lto.*"
)


class _Command(NamedTuple):
    source: Path
    flags: list[str]


def find_compile_commands(folder: Path) -> Path | None:
    """The latest that a build has left."""
    found = [path for place in _USUAL_PLACES for path in folder.glob(f"{place}compile_commands.json")]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def carry_over(file: Path, folder: Path, found: FoundExtensions) -> None:
    """Adds each target that is a Python module with CUDA sources, and takes its name off the foreign ones."""
    targets = _read_targets(file)
    modules = {target: name for target, commands in targets.items() if (name := _module_name(target, commands))}
    for target, module in modules.items():
        commands = targets[target]
        if not any(each.source.suffix == ".cu" for each in commands):
            continue
        name = next((each for each in found.foreign if each.rpartition(".")[2] == module), module)
        if reason := _why_no_table(commands, folder, file.resolve().parent):
            found.notes.append(f"The compile commands of {name} make no table, since {reason}.")
            found.foreign += [] if name in found.foreign else [name]
            continue
        device, host = (_flags_of(commands, is_device=is_device) for is_device in (True, False))
        given = GivenExtension(name, [str(each.source) for each in commands], [*device[0]], [*host[0]] if host else [])
        table, specific = table_for(given, folder, found.notes)
        found.tables[name] = table | {"arch-specific": bool(specific)}
        is_named = name in found.foreign
        found.foreign = [each for each in found.foreign if each != name]
        note = f"{name} is carried over from {file}, which has one arch's flags and does not say what is linked."
        if others := sorted(targets.keys() - modules.keys()):
            note += f" If it links {' or '.join(others)}, add their sources."
        if not is_named:
            note += f' If it is imported from a package, rename its table, as in [extension."mypackage.{name}"].'
        found.notes.append(note)


def _read_targets(file: Path) -> dict[str, list[_Command]]:
    targets: defaultdict[str, list[_Command]] = defaultdict(list)
    try:
        for entry in json.loads(read_text(file)):
            words = entry.get("arguments") or shlex.split(entry["command"])
            directory = Path(entry["directory"])
            if target := _TARGET.search(" ".join(words[words.index("-o") :] if "-o" in words else ())):
                flags = list(_own_flags(_expanded(words[1:], directory), directory, entry["file"]))
                targets[target[1]].append(_Command((directory / entry["file"]).resolve(), flags))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is not a list of compile commands ({error!r}). Delete it, or build again.") from None
    return targets


def _expanded(words: list[str], directory: Path) -> Iterator[str]:
    """CMake keeps nvcc's include folders in a file of options."""
    rest = iter(words)
    for word in rest:
        if word == "--options-file" or word.startswith("@"):
            yield from shlex.split(read_text(directory / (word[1:] if word[0] == "@" else next(rest, ""))))
        else:
            yield word


def _own_flags(words: Iterator[str], directory: Path, source: str) -> Iterator[str]:
    for word in words:
        if word in _TAKES_A_FILE:
            next(words, "")
        elif path := re.fullmatch(r"(?:-I|-isystem)=?(.*)", word):
            yield f"-I{os.path.normpath(directory / (path[1] or next(words, '')))}"
        elif word != source and not _CMAKES_OWN.fullmatch(word):
            yield word


def _module_name(target: str, commands: list[_Command]) -> str | None:
    for command in commands:
        if command.source.is_file() and (found := _MODULE.search(os.fsdecode(command.source.read_bytes()))):
            macros = dict(flag[2:].split("=", 1) for flag in command.flags if re.match(r"-D\w+=", flag))
            return macros.get(found[1], target if found[1] == "TORCH_EXTENSION_NAME" else found[1])
    return None


def _flags_of(commands: list[_Command], *, is_device: bool) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(tuple(each.flags) for each in commands if (each.source.suffix == ".cu") == is_device))


def _why_no_table(commands: list[_Command], folder: Path, build: Path) -> str | None:
    root = folder.resolve()
    for command in commands:
        if not command.source.is_file():
            return f"its source {command.source} is gone"
        headers = [Path(flag[2:]) for flag in command.flags if flag.startswith("-I")]
        made = [path for path in (command.source, *headers) if build != root and path.is_relative_to(build)]
        if made:
            return f"it needs {made[0]}, which CMake generates or fetches"
    if any(len(_flags_of(commands, is_device=is_device)) > 1 for is_device in (True, False)):
        return "its sources have different flags"
    return None
