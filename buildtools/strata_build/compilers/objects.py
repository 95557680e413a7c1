"""Gets the object file of one CUDA or host source: from the store, or by compiling it."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from strata_build.compilers.faults import KNOWN_FAULTS
from strata_build.compilers.source_jobs import CompileJob, Headers, WholeCommand
from strata_build.compilers.tools import Tools
from strata_build.store import Entry, digest, key_of
from strata_build.toolchains import CudaToolchain
from strata_kernels.format.sources import SourceReader, Sources, names_in
from strata_kernels.processes.children import CompileError

INCLUDE = Path(__file__).parents[1] / "include"


class SourceError(CompileError):
    """The compiler refused the source itself, and will again. The message is all that it said."""


@dataclass(frozen=True)
class Workspace:
    """What the sources of one library share."""

    toolchain: CudaToolchain
    links: dict[str, Path]  # sources and flags name a folder by its link
    include: tuple[str, ...] = ()  # the links that flags put on the include path
    forced: tuple[str, ...] = ()  # files that flags include in every source
    texts: dict[str, str] = field(default_factory=dict)
    headers: tuple[Headers, ...] = ()
    is_heavy: bool = False
    whole: WholeCommand | None = None

    @functools.cached_property
    def folders(self) -> dict[str, str]:
        return {link: os.path.realpath(folder) for link, folder in self.links.items()}

    def sources(self, roots: Sequence[str], names: Sequence[str], reader: SourceReader) -> Sources:
        parts = (root.partition("/") for root in roots)
        files = [(self.folders[link], name) for link, _, name in parts if link in self.links]
        return Sources(files, [self.folders[link] for link in self.include], names, reader)


def compile_object(workspace: Workspace, source: str, flags: Sequence[str], tools: Tools) -> Entry:
    """`source` starts with the name of a link, or is one of the texts. Raises SourceError if it is wrong.

    The facts' "names" are the headers that it needs, beyond those that its files spell out.
    """
    texts = {path: text for path, text in workspace.texts.items() if path == source or path in workspace.forced}
    written = names_in("\n".join([*texts.values(), *flags]))
    roots = [source, *workspace.forced, *(name.removeprefix("../") for name in written if name.startswith("../"))]
    include = [workspace.folders[link] for link in workspace.include]
    names = written
    sources = workspace.sources(roots, names, tools.reader)
    while True:
        entry = _compile(workspace, source, flags, texts, sources, tools)
        shadowing = [name for name in entry.facts["system"] if any(tools.reader.has(each, name) for each in include)]
        more = list(dict.fromkeys([*names, *entry.facts["missing"], *shadowing]))
        wider = workspace.sources(roots, more, tools.reader) if more != names else sources
        if len(wider.paths) == len(sources.paths) and len(wider.folders) == len(sources.folders):
            break
        names = more
        sources = wider
    if "error" in entry.facts:
        raise SourceError(entry.facts["error"])
    if gone := [path for path in entry.facts["missing"] if not os.path.isfile(path)]:
        raise SourceError(f"fatal error: {gone[0]}: No such file or directory")
    return Entry(entry.facts | {"names": names}, entry.data)


def _compile(
    workspace: Workspace, source: str, flags: Sequence[str], texts: dict[str, str], sources: Sources, tools: Tools
) -> Entry:
    toolchain = workspace.toolchain

    def make() -> Entry:
        numbered = zip(sources.paths, sources.files, sources.originals, strict=True)
        job = CompileJob(
            toolchain,
            source,
            tuple(flags),
            workspace.folders,
            sources.folders,
            {path: (file.data, number) for path, file, number in numbered},
            texts,
            workspace.headers,
            workspace.is_heavy,
            is_local=sources.has_absolute_names or bool(toolchain.own_home),
            named_whole=tuple(sorted(sources.named_whole, key=len)),
            whole=workspace.whole,
        )
        entry = tools.cuda.compile(job)
        # An absolute name leads to the file itself, and not to our copy.
        for path, file in zip(sources.paths, sources.files, strict=True):
            if sources.has_absolute_names and digest(Path(path).read_bytes()) != file.sha256:
                raise CompileError(f"{path} was saved while it was being compiled. Build again.")
        return entry

    # Host code is the same whichever ptxas a cell has.
    cuda = (
        toolchain.fingerprint if source.endswith(".cu") or workspace.whole else toolchain.fingerprint.partition(",")[0]
    )
    locked = [each.fingerprint for each in (toolchain.host.component, toolchain.library_headers)]
    locked += [each.component.fingerprint for each in workspace.headers]
    key = key_of("object", KNOWN_FAULTS, cuda, locked, source, flags, texts, sources.sha256, str(workspace.whole))
    return tools.store.produce(key, make)
