"""Finds a header that the plain compiler would read, and that the build did not."""

import os
import re
import sys
from collections.abc import Collection, Iterator

from strata_kernels.format.sources import SourceReader, Sources
from strata_kernels.interop.extensions.links import Links
from strata_kernels.interop.toolchain_folders import is_toolchains

_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH")
_STANDARD = re.compile(
    r"""(assert|ctype|errno|features|fenv|float|inttypes|limits|locale|math|signal|std[a-z]+|strings?|time|wchar|wctype
        |alloca|endian|pthread|sched|unistd|Python|cuda|cuda_(runtime|runtime_api|fp16|bf16|fp8)|builtin_types
        |(device|driver|vector|library|surface|texture)_(types|functions)|device_launch_parameters)\.h
    |c(assert|ctype|errno|float|limits|math|std(arg|def|int|io|lib)|string|time|wchar)
    |algorithm|array|atomic|functional|limits|memory|new|optional|string|tuple|type_traits|utility|vector""",
    re.VERBOSE,
)


def standard_names(folders: Collection[str]) -> list[str]:
    """Files in these folders that are named as the toolchain's headers, for when the build's list is not at hand."""
    packages = (sys.modules[name].__file__ or "" for name in ("torch", "tvm_ffi") if name in sys.modules)
    homes = [os.path.join(os.path.dirname(file), "include") for file in packages]
    names = {name for folder in folders for name in os.listdir(folder) if _STANDARD.fullmatch(name)}
    return sorted(names.union(*(_files_of_both(folder, home) for folder in folders for home in homes)))


def _files_of_both(one: str, other: str) -> Iterator[str]:
    if os.path.isdir(one) and os.path.isdir(other) and not os.path.samefile(one, other):
        for name in {*os.listdir(one)} & {*os.listdir(other)}:
            if os.path.isfile(os.path.join(one, name)):
                yield name
            inside = _files_of_both(os.path.join(one, name), os.path.join(other, name))
            yield from (f"{name}/{each}" for each in inside)


def hidden_headers(links: Links, found: Sources, names: Collection[str], system: Collection[str]) -> Iterator[str]:
    """`found` was made with `names`. `system` has the names by which the toolchain's own headers are included."""
    reader = SourceReader()
    folder_of = {f"folder{index}": folder for index, folder in enumerate(links.folders)}
    include = [folder_of[link] for link in links.include]
    covered = set(map(os.path.realpath, found.paths))

    def files_in(folder: str, wanted: Collection[str]) -> list[str]:
        return [os.path.join(folder, name) for name in wanted if not os.path.isabs(name) and reader.has(folder, name)]

    spelled = sorted({*names, *(name for file in found.files for name in file.names)})
    for folder in include:
        yield from (path for path in files_in(folder, system) if os.path.realpath(path) not in covered)
    for toolchains, link in dict.fromkeys(links.overtaken):
        yield from files_in(toolchains, [name for name in spelled if reader.has(folder_of[link], name)])
    for folder in folders_from_environment():
        if folder not in map(folder_of.get, links.searched_first):
            yield from files_in(folder, [*spelled, *system])


def folders_from_environment() -> list[str]:
    listed = (folder for name in _PATH_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep))
    return [os.path.realpath(folder) for folder in listed if os.path.isabs(folder) and not is_toolchains(folder)]
