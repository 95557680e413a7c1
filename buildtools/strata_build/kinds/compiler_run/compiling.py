"""Repeats one recorded compile with the locked toolchain, and notes all that it read."""

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from strata_build.compilers.advice import errors_in
from strata_build.compilers.objects import SourceError, Workspace, compile_object
from strata_build.compilers.shipping import UnfitError
from strata_build.compilers.source_jobs import WholeCommand
from strata_build.compilers.tools import Tools
from strata_build.errors import InputError
from strata_build.project.declarations import UNSAFE_IN_SOURCE
from strata_build.project.fields import in_package
from strata_build.store import Entry
from strata_build.toolchains import CudaToolchain
from strata_kernels.format.compiler_runs import CompilerStep, Reads, path_of
from strata_kernels.format.recording import Folder, RecordedCompile
from strata_kernels.format.sources import SourceReader, names_in
from strata_kernels.interop.compilers.steps import CUDA_LINK, compile_step, public_text

_MODES = {"cubin": "-cubin", "ptx": "-ptx", "fatbin": "-fatbin", "object": "-c", "library": "-c"}
_LIBRARY_HEADERS = "cuda2"  # cuBLAS's and the like, which a whole toolkit has among CUDA's own
_COMPUTED_INCLUDE = re.compile(rb"#[ \t]*include(?:_next)?[ \t]+\w|__has_include(?:_next)?\s*\(\s*\w")
_BESIDE_SOURCE = re.compile(r"^folder0/\.(folder\d+)/")


class RepeatedCompile(NamedTuple):
    step: CompilerStep
    entry: Entry
    reads: Reads


def compile_recorded(
    recorded: RecordedCompile, project: Path, toolchain: CudaToolchain, tools: Tools
) -> RepeatedCompile:
    """Raises UnfitError if the compiler refuses it, and InputError if its files are not here."""
    with tempfile.TemporaryDirectory(prefix="strata-") as name:
        embedded = Path(name).resolve()
        links = _lay_out(recorded, project, embedded)
        source = links["folder0"] / recorded.source
        if not source.is_file():
            raise InputError(f"there is no {source}. Put it back, or record again with --replace")
        if re.search(UNSAFE_IN_SOURCE, recorded.source):
            raise UnfitError("its source's name holds one of $ ` \" or a comma")
        whole = WholeCommand(recorded.tool, _MODES[recorded.product])
        workspace = Workspace(
            toolchain, links, tuple(recorded.include), tuple(recorded.forced), whole=whole, is_heavy=True
        )
        try:
            entry = compile_object(workspace, f"folder0/{recorded.source}", _flags(recorded), tools)
        except SourceError as error:
            raise UnfitError(errors_in(str(error), links).replace(f"{embedded}/", "")) from None
        if outside := entry.facts["missing"]:
            raise UnfitError(f"{os.path.basename(outside[0])} is included by its whole path, in a header")
        folders = list(workspace.folders.values())
        text = public_text(tools.reader.read(os.path.realpath(source)).data)
        step = compile_step(recorded.tool, recorded.product, recorded.flags, recorded.source, text)
        return RepeatedCompile(step, entry, _reads(recorded, entry, folders, tools.reader))


def packaged_path(place: dict[str, str]) -> Path:
    if not (path := in_package(place["package"], place["path"])):
        raise InputError(f"it has files in the package {place['package']}. Install that beside strata-build")
    return path


def _lay_out(recorded: RecordedCompile, project: Path, embedded: Path) -> dict[str, Path]:
    def folder(place: Folder) -> Path:
        if isinstance(place, str):
            return project / place
        return embedded / place["embedded"] if "embedded" in place else packaged_path(place)

    links = {f"folder{index}": folder(place) for index, place in enumerate(recorded.folders)}
    if not links.keys() >= {*recorded.include, *(file.partition("/")[0] for file in recorded.forced)}:
        raise InputError("it names a folder that it does not list. Delete the line, and record again")
    for name, text in recorded.embedded.items():
        (embedded / name).parent.mkdir(parents=True, exist_ok=True)
        (embedded / name).write_bytes(os.fsencode(text))
    if links["folder0"].is_relative_to(embedded) and links["folder0"].is_dir():
        for link, path in links.items():
            (links["folder0"] / f".{link}").symlink_to(path.absolute())
    return links


def _flags(recorded: RecordedCompile) -> list[str]:
    flags = ["-isystem", _LIBRARY_HEADERS] if recorded.tool == "nvcc" else []
    for before, flag in zip(["", *recorded.flags], recorded.flags, strict=False):
        flags += [flag, before, _LIBRARY_HEADERS] if flag == CUDA_LINK else [flag]
    # Older drivers cannot read newer compression.
    flags += ["--no-compress", "-Wno-deprecated-gpu-targets"] if recorded.tool == "nvcc" else []
    return flags


def _reads(recorded: RecordedCompile, entry: Entry, folders: list[str], reader: SourceReader) -> Reads:
    source = f"folder0/{recorded.source}"
    generated = [f"folder{index}/" for index, place in enumerate(recorded.folders) if "embedded" in _keys(place)]
    linked = {_BESIDE_SOURCE.sub(r"\1/", path) for path in entry.facts["read"]} | {source}
    # A generated header is the likeliest to differ.
    paths = sorted(linked, key=lambda path: (not path.startswith(tuple(generated)), path))
    files = {path: reader.read(os.path.realpath(path_of(path, folders))) for path in paths}
    spelled = {
        path: [name for name in file.names if not name.startswith((".folder", "/"))] for path, file in files.items()
    }
    names = {*entry.facts["system"], *names_in("\n".join(recorded.flags))}.union(*spelled.values())
    names |= {path.partition("/")[2] for path in paths if path != source}  # since a macro may have named it
    beside: dict[str, set[str]] = {}
    for path, file in files.items():
        wanted = names if _COMPUTED_INCLUDE.search(file.data) else spelled[path]
        beside.setdefault(os.path.dirname(path), set()).update(wanted)
    hashes = {path: file.sha256 for path, file in files.items() if path != source}
    reads = Reads(hashes, sorted(names), {folder: sorted(beside[folder]) for folder in sorted(beside)}, [])
    return reads._replace(present=sorted(set(reads.places(recorded.include, folders, reader))))


def _keys(place: Folder) -> list[str]:
    return [] if isinstance(place, str) else list(place)
