"""Compiles one CUDA or host source to an object file.

The compiler sees the project only through links in a scratch folder. So no path of this machine reaches an object or a
key, and a folder's name may hold what nvcc's shell commands could not.
"""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata_build.compiling.gates import first_arch_with
from strata_build.compiling.ptx import opcodes
from strata_build.compiling.ptxas import check_whole, read_resources
from strata_build.compiling.tools import Tools
from strata_build.compiling.triton.lowering import exposed_to
from strata_build.execution.processes import CompileError
from strata_build.store import Entry, digest, key_of
from strata_build.store.folders import toolchains_folder
from strata_build.toolchains import Component, CudaToolchain

INCLUDE = Path(__file__).parents[2] / "include"
# Intrinsics that an old arch lacks: the feature, and what strata/compat.cuh has in their place.
_FALLBACKS = {"__dp4a": ("dp4a", "strata::dp4a"), "__nanosleep": ("nanosleep", "strata::spin_pause")}


@dataclass(frozen=True)
class Workspace:
    toolchain: CudaToolchain
    links: dict[str, Path]  # the project, then the include folders in their order
    components: tuple[str, ...]  # NVIDIA's libraries that are locked apart from nvcc
    macros: str

    @functools.cached_property
    def identity(self) -> list[Any]:
        toolchain = self.toolchain
        extra = [Component(f"{name}-{toolchain.cuda}", toolchain.platform).identity for name in self.components]
        return [toolchain.identity, toolchain.host.component.identity, extra, list(self.links), self.macros]

    def nvidia_folders(self) -> list[Path]:
        return [self.toolchain.target_folder(name) for name in (None, *self.components)]

    @contextlib.contextmanager
    def open(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="strata-") as name:
            work = Path(name)
            for link, folder in self.links.items():
                (work / link).symlink_to(folder)
            (work / "macros.h").write_text(self.macros, encoding="utf-8")
            yield work

    def real_path(self, linked: str) -> Path:
        link, _, rest = linked.partition("/")
        return self.links[link] / rest if link in self.links else Path(linked)

    def fingerprint(self, read: list[str], names: list[str]) -> str:
        """Covers the files that were read, and any new file that would be found before one of them."""
        paths = list(map(self.real_path, read))
        contents = [digest(path.read_bytes()) if path.is_file() else None for path in paths]
        folders = [*self.links.values(), *dict.fromkeys(path.parent for path in paths)]
        shadows = [sorted(set(os.listdir(folder)).intersection(names)) if folder.is_dir() else [] for folder in folders]
        return key_of(contents, shadows)


def compile_object(workspace: Workspace, source: str, flags: list[str], tools: Tools) -> Entry:
    """`source` starts with the name of a link."""

    def make() -> Entry:
        toolchain, is_cuda = workspace.toolchain, source.endswith(".cu")
        includes = [f"-I{link}" for link in workspace.links]
        includes += [flag for folder in workspace.nvidia_folders() for flag in ("-isystem", str(folder / "include"))]
        with workspace.open() as work:
            if is_cuda:
                # Otherwise the names of anonymous namespaces would hash the source's real path.
                stable_name = f"--orig_src_path_name={re.sub(r'[^A-Za-z0-9_./]', '_', source)}"
                command = [
                    *toolchain.nvcc_command(work),
                    "-Xcudafe",
                    stable_name,
                    "-Xptxas=-v",
                    "--keep",
                    "--keep-dir=kept",
                ]
            else:
                command = [str(toolchain.host.tool("gcc" if source.endswith(".c") else "g++"))]
            command += [
                *flags,
                *includes,
                "-include",
                "macros.h",
                "-MD",
                "-MF",
                "read.d",
                "-c",
                source,
                "-o",
                "object.o",
            ]
            (work / "kept").mkdir()
            status, report = tools.children.run(command, cwd=work, env=toolchain.env)
            if status:
                raise CompileError(_explain(report, workspace))
            for cubin in work.glob("kept/*.cubin"):
                check_whole(cubin)
            every = _dependencies((work / "read.d").read_text(encoding="utf-8"))
            ptx = "".join(file.read_text(encoding="utf-8") for file in work.glob("kept/*.ptx"))
            data = (work / "object.o").read_bytes()
        # The locked toolchains' own headers, and macros.h, are in the key already.
        locked = (f"{toolchains_folder()}/", f"{toolchains_folder().resolve()}/", f"{work}/")
        read = sorted(path for path in every if "/" in path and not path.startswith(locked))
        names = sorted({part for path in every for part in Path(path).parts[-2:]} - {*workspace.links})
        facts = {"read": read, "names": names, "fingerprint": workspace.fingerprint(read, names)}
        return Entry(facts | read_resources(report) | {"opcodes": opcodes(ptx), "exposed_to": exposed_to(ptx)}, data)

    def is_current(entry: Entry) -> bool:
        return bool(entry.facts["fingerprint"] == workspace.fingerprint(entry.facts["read"], entry.facts["names"]))

    content = digest(workspace.real_path(source).read_bytes())
    return tools.store.produce(key_of("object", workspace.identity, source, content, flags), make, is_current)


def _dependencies(rule: str) -> set[str]:
    words = re.findall(r"(?:\\ |\S)+", rule.partition(":")[2].replace("\\\n", " "))
    return {re.sub(r"\\([ #])|\$(\$)", r"\1\2", word).removeprefix("./") for word in words}


def _explain(report: str, workspace: Workspace) -> str:
    lines = [line for line in report.splitlines() if re.search(r"error|fatal|[Kk]illed|signal", line)]
    lines = [line for line in lines if not re.match(r"\d+ (catastrophic )?errors? detected", line)]
    text = "\n    ".join(lines[:8] or report.splitlines()[-8:])
    links = "|".join(workspace.links)
    text = re.sub(rf"(?<![\w/])(?:\./)?({links})/", lambda found: f"{workspace.links[found[1]]}/", text)
    for intrinsic, (feature, fallback) in _FALLBACKS.items():
        if intrinsic in text:
            text += (
                f"\n  {intrinsic} needs {first_arch_with(feature)} or later. Include <strata/compat.cuh> and call "
                f"{fallback}, which works on every arch, or set min-arch."
            )
    if re.search(r"[Kk]illed|signal 9", text):
        text += "\n  A compiler was killed, most likely because it ran out of memory. Lower --jobs."
    return text
