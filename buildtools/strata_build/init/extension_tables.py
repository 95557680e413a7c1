"""An [extension.NAME] table, from the sources and flags that another build system gives an extension."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata_kernels.format.flags import without_arch
from strata_kernels.format.signature import Json
from strata_kernels.interop.extensions.describing import place_of_folder
from strata_kernels.interop.toolchain_folders import is_toolchains
from strata_matrix import CUDAS, Arch

_SET_BY_THE_BUILD = re.compile(r"-D(_GLIBCXX_USE_CXX11_ABI=1|TORCH_EXTENSION_NAME=.*)|--?std=c\+\+1[14]")
_ALWAYS_LINKED = re.compile(r"c10.*|torch.*|cudart.*|cudadevrt|m|dl|rt|pthread|gomp|stdc\+\+")


@dataclass
class FoundExtensions:
    tables: dict[str, Json] = field(default_factory=dict)
    archs: dict[str, list[Arch]] = field(default_factory=dict)  # those that each is built for
    foreign: list[str] = field(default_factory=list)  # those that another tool compiles, so that no flags are known
    notes: list[str] = field(default_factory=list)  # what could not be carried over


@dataclass(frozen=True)
class GivenExtension:
    """With the names of setuptools' `Extension`."""

    name: str
    sources: list[str]
    device_flags: list[str]
    host_flags: list[str]
    include_dirs: list[str] = field(default_factory=list)
    define_macros: list[tuple[str, Any]] = field(default_factory=list)
    undef_macros: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    extra_objects: list[str] = field(default_factory=list)
    dlink: bool = False
    py_limited_api: bool = False


def table_for(extension: GivenExtension, folder: Path, notes: list[str]) -> tuple[Json, set[int]]:
    """The table, and the archs for which the extension asks for a target such as sm_90a."""
    device, specific = without_arch(extension.device_flags)
    include = list(extension.include_dirs)
    standards = []

    def own_flags(flags: list[str]) -> list[str]:
        kept = []
        words = iter([*flags, *(f"-U{name}" for name in extension.undef_macros)])
        for flag in words:
            if path := re.fullmatch(r"(?:-I|-isystem|--include-path)[= ]?(.*)", flag):
                include.append(path[1] or next(words, ""))
            elif standard := re.fullmatch(r"--?std[= ](?:c|gnu)\+\+(17|20)", flag):
                standards.append(f"c++{standard[1]}")
            elif flag in ("-lineinfo", "--generate-line-info"):
                notes.append(f"{flag} is left out, since it can double the size of a wheel. Add it to profile.")
            elif flag and not _SET_BY_THE_BUILD.fullmatch(flag):
                kept.append(flag)
        return kept

    flags = own_flags(device)
    if extension.dlink:
        flags.append("-rdc=true")
    host_flags = own_flags(extension.host_flags)
    defines = {name: 1 if value is None else value for name, value in extension.define_macros}
    if extension.py_limited_api and "Py_LIMITED_API" not in " ".join([*host_flags, *defines]):
        defines["Py_LIMITED_API"] = "0x030B0000"
    known = CUDAS[0].libraries
    foreign = [name for name in extension.libraries if name not in known and not _ALWAYS_LINKED.fullmatch(name)]
    if foreign := foreign + extension.extra_objects:
        fix = "Add its sources, or name its package under `libraries`."
        notes.append(f"{extension.name} also links {', '.join(foreign)}. {fix}")
    root = folder.resolve()
    folders = dict.fromkeys((root / path).resolve() for path in include)
    table = {
        "sources": [os.path.relpath(os.path.join(root, source), root) for source in extension.sources],
        "include": [
            place_of_folder(path, root) or os.path.relpath(path, root)
            for path in folders
            if path.is_dir() and not is_toolchains(str(path))
        ],
        "defines": defines,
        "std": max(standards, default=""),
        "host-flags": host_flags,
        "flags": flags,
    }
    return table, specific
