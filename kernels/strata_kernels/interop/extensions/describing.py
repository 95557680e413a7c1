"""Describes a call of `load` or `load_inline` as a line of a recording, with no path of this machine."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from strata_kernels.format.recording import ExtensionCall
from strata_kernels.format.signature import NotAValueError
from strata_kernels.format.sources import Sources, names_in
from strata_kernels.interop.extensions.calls import LoadCall
from strata_kernels.interop.extensions.hidden_headers import hidden_headers, standard_names
from strata_kernels.interop.extensions.private import (
    holds_private_path,
    path_in_flags,
    private_variable,
    without_paths_in_comments,
)
from strata_kernels.interop.extensions.requests import copy_of

_MOST_EMBEDDED = 8_000_000


def project_of(recording: str | os.PathLike[str]) -> Path:
    """The folder that a recording's paths start from: its project's, or else its own."""
    folder = Path(recording).resolve().parent
    return next(filter(_is_project, (folder, *folder.parents, Path.cwd())), folder)


def _is_project(folder: Path) -> bool:
    pyproject = folder / "pyproject.toml"
    return (folder / "strata.toml").is_file() or (pyproject.is_file() and b"tool.strata" in pyproject.read_bytes())


def describe_call(call: LoadCall, project: Path) -> ExtensionCall:
    """Raises NotAValueError for a call that a line could not hold truly, or not without something private."""
    request = call.request
    texts = {name: without_paths_in_comments(text) for name, text in inline_sources(call).items()}
    names = names_in("\n".join([*texts.values(), *call.flags, *call.host_flags]))
    found = call.files([*names, *standard_names(call.include_folders)])
    if hidden := next(hidden_headers(call.links, found, names, ()), None):
        raise NotAValueError(
            f"the compiler may read {hidden}, and the build would not. Name your own folders in extra_include_paths, "
            "before any of the toolchain's"
        )
    sources = [*texts.values(), *(os.fsdecode(file.data) for file in found.files)]
    if variable := private_variable(call.from_environment, sources):
        raise NotAValueError(
            f"{variable} gives it a flag with free text, which may be private. Unset that, or pass the flag in the call"
        )
    places = [place_of_folder(Path(folder), project) for folder in call.folders]
    embedded = embed(call.folders, places, found)
    recorded = ExtensionCall(
        name=request.name,
        loader=request.loader,
        call=call.key,
        folders=places,
        sources=[*call.sources, *texts],
        include=call.include,
        forced=call.forced,
        included=call.included,
        flags=call.flags,
        host_flags=call.host_flags,
        specific=sorted(call.specific),
        torch=sys.modules["torch"].__version__.partition("+")[0] if request.loader == "torch" else "",
        texts=texts,
        embedded=embedded,
    )
    refuse_paths(recorded)
    return recorded


def refuse_paths(call: ExtensionCall) -> None:
    """The reason leaves the path out, since a wheel may hold it."""
    flags = [*call.flags, *call.host_flags]
    if path_in_flags(flags) or holds_private_path("\n".join(flags)):
        raise NotAValueError("one of its flags names a path of the machine that records it")
    for name, text in (call.texts | call.embedded).items():
        if holds_private_path(text):
            raise NotAValueError(
                f"its source {name.partition('/')[2]} holds a path of the machine that records it. Pass the path at "
                "run time, or name an include folder"
            )


def inline_sources(call: LoadCall) -> dict[str, str]:
    """The files that the loader itself makes of the call's strings, by running it up to where it would compile."""
    request = call.request
    if not request.is_inline:
        return {}

    def read(name: str, sources: list[str], *others: Any, **options: Any) -> dict[str, str]:
        return {f"inline/{Path(path).name}": os.fsdecode(Path(path).read_bytes()) for path in sources}

    arguments = request.arguments | {name: list(texts) for name, texts in call.texts.items()}
    if request.loader == "torch":
        writer = copy_of(request.function, _jit_compile=read, remove_extension_h_precompiler_headers=lambda: None)
        arguments |= {"use_pch": False}
    else:
        build = copy_of(
            request.function.__globals__["build_inline"], _build_impl=read, _resolve_gpu_backend=lambda _: "cuda"
        )
        writer = copy_of(request.function, build_inline=build, load_module=lambda texts, **options: texts)
    with tempfile.TemporaryDirectory(prefix="strata-") as folder:
        return dict(writer(**arguments | {"build_directory": folder}))


def place_of_folder(folder: Path, project: Path) -> Any:
    """Where another machine finds the folder, or None if it has no way to."""
    installed = [Path(entry).resolve() for entry in sys.path if entry.endswith("-packages")]
    for site in installed:
        if site in folder.parents and (parts := folder.relative_to(site).parts)[0].isidentifier():
            return {"package": parts[0], "path": "/".join(parts[1:]) or "."}
    if folder.is_relative_to(project):
        return folder.relative_to(project).as_posix()
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__") or ""
        if (
            name.isidentifier()
            and file.endswith("__init__.py")
            and folder.is_relative_to(home := Path(file).resolve().parent)
        ):
            return {"package": name, "path": folder.relative_to(home).as_posix()}
    return None


def embed(folders: list[str], places: list[Any], found: Sources, *, by_nearest: bool = False) -> dict[str, str]:
    """Files that lie anywhere else, as generated ones do, go into the recording. Fills in their `places`.

    With `by_nearest`, a file goes by the nearest of the folders above it, and stays out if that has a place.
    """
    outside = [Path(folder) for folder, place in zip(folders, places, strict=True) if place is None]
    if not outside:
        return {}
    known = [Path(folder) for folder, place in zip(folders, places, strict=True) if place]

    def is_outside(path: Path) -> bool:
        above = sorted(filter(path.is_relative_to, [*outside, *known]), key=lambda each: len(each.parts))
        return not above or any(each in outside for each in (above[-1:] if by_nearest else above))

    files = {
        path: file.data for path, file in zip(map(Path, found.paths), found.files, strict=True) if is_outside(path)
    }
    if sum(map(len, files.values())) > _MOST_EMBEDDED:
        raise NotAValueError(
            f"it reads over {_MOST_EMBEDDED // 10**6} MB from {outside[0]}, which is neither in the project nor in an "
            "installed package. Move that folder into the project"
        )
    # A folder that `..` leads to is kept too, so that the files keep their places among one another.
    above = {Path(real) for real in found.folders.values() if any(each.is_relative_to(real) for each in outside)}
    tops = sorted({*outside, *(above if not found.has_absolute_names else ())}, key=lambda each: len(each.parts))
    numbers: dict[Path, int] = {}

    def name_of(path: Path) -> str | None:
        holding = list(filter(path.is_relative_to, tops))
        if not holding:
            return None
        # The name of a folder within another may be private, unless a source spells it.
        is_apart = by_nearest and holding[0] not in above and str(holding[-1]) not in found.folders.values()
        top = holding[-1 if is_apart else 0]
        return (Path(f"outside{numbers.setdefault(top, len(numbers))}") / path.relative_to(top)).as_posix()

    for index, folder in enumerate(folders):
        places[index] = places[index] or {"embedded": name_of(Path(folder))}
    return {name: os.fsdecode(data) for path, data in files.items() if (name := name_of(path))}
