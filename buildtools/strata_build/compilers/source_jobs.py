"""Compiles one CUDA or host source in a scratch folder, from a copy of its files. A job is plain data, so any
machine can take it.

The compiler sees those files only through links. So no path of this machine reaches an object, and a folder's name
may hold what nvcc's shell commands could not.
"""

import contextlib
import os
import re
import signal
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from strata_build.compilers.blocks import declared_bounds, registers_used
from strata_build.compilers.faults import exposed_to
from strata_build.compilers.nvcc import Nvcc
from strata_build.store import Entry, Store
from strata_build.store.folders import toolchains_folder
from strata_build.toolchains import Component, CudaToolchain
from strata_kernels.lowering.ptx.reading import opcodes
from strata_kernels.lowering.ptxas import read_resources
from strata_kernels.processes.children import Children, CompileError
from strata_kernels.processes.forking import OUT_OF_MEMORY
from strata_kernels.processes.limits import MEMORY_PER_HEAVY_JOB, machine_capacity

_MISSING = re.compile(r"fatal error: (.*): No such file or directory")
_INCLUDED = re.compile(rb'#[ \t]*include(?:_next)?[ \t]*["<]([^">\n]+)')
_ASKED_FOR = re.compile(rb'__has_include(?:_next)?\s*\(\s*["<]([^">\n]+)')
_PTXAS_REPORT = re.compile(r"^(?:ptxas (?!.*Compile time)|\s+\d+ bytes stack).*\n", re.MULTILINE)
# Other failures, such as a full disk, may pass, and so are not stored.
_ABOUT_THE_CODE = re.compile(r"[:(]\d+\)?: (?:fatal |catastrophic )?error|line \d+; (?:error|fatal)|ptxas error")
_KILLED = re.compile(r"^Killed|: Killed|signal 9", re.MULTILINE)
_ABOUT_THE_MACHINE = re.compile(r"No space left|[Kk]illed|signal|quota|too large|error writing|error while writing")


@dataclass(frozen=True)
class Headers:
    """Locked headers beyond CUDA's: torch's or Python's."""

    name: str
    component: Component
    folders: tuple[str, ...]


@dataclass(frozen=True)
class WholeCommand:
    """For flags that are a program's own command. They put the locked headers, `cuda0` and so on, in their order."""

    tool: str  # "nvcc" or "c++"
    mode: str  # such as -c or -cubin


@dataclass(frozen=True)
class CompileJob:
    toolchain: CudaToolchain
    source: str  # it starts with the name of a link, or is one of `texts`
    flags: tuple[str, ...]
    links: dict[str, str]  # to real folders
    folders: dict[str, str]  # each that an include passes through, and where it really is
    files: dict[str, tuple[bytes, int]]  # by real path, each with a number that only its links share
    texts: dict[str, str]  # files that the build wrote, by their path in the scratch folder
    headers: tuple[Headers, ...]
    is_heavy: bool
    is_local: bool  # it reads files that only this machine has
    named_whole: tuple[str, ...] = ()  # folders whose files are included by absolute paths, as they are spelled
    whole: WholeCommand | None = None


class SourceCompiler(Protocol):
    def compile(self, job: CompileJob) -> Entry: ...


class LocalCompiler:
    def __init__(self, store: Store, children: Children, jobs: int | None = None) -> None:
        self._store = store
        self._children = children
        # A job keeps its turn from one step to the next, so that few scratch folders exist at once.
        self._turn = threading.Semaphore(jobs) if jobs else contextlib.nullcontext()
        self._room = threading.Semaphore(max(1, machine_capacity().free_memory // MEMORY_PER_HEAVY_JOB))

    def compile(self, job: CompileJob) -> Entry:
        """The object (with -cubin, the PTX), or an "error". Its facts name the headers wanted from outside the copy."""
        system = [("cuda", folder) for folder in job.toolchain.include_folders()]
        system += [(each.name, each.component.install() / folder) for each in job.headers for folder in each.folders]
        room = self._room if job.is_heavy else contextlib.nullcontext()
        with room, self._turn, tempfile.TemporaryDirectory(prefix="strata-") as name:
            work = Path(name).resolve()
            _copy(job, work)
            locked = []  # nvcc and torch search their own headers before the folders that flags name with -isystem
            for index, (kind, folder) in enumerate(system):
                (work / f"{kind}{index}").symlink_to(folder)
                locked += ["-isystem", f"{kind}{index}"]
            arguments = [*job.flags, job.whole.mode] if job.whole else [*locked, *job.flags]
            if not job.whole and "-cubin" not in arguments:
                arguments.append("-c")
            nvcc = Nvcc(job.toolchain, work, self._store, self._children, job.named_whole)
            status, report = self._run(job, [*arguments, job.source, "-o", "object.o"], work, nvcc)
            if status:
                if _KILLED.search(report) or OUT_OF_MEMORY.search(report):
                    raise CompileError(
                        f"A compiler {self._children.why_died(signal.SIGKILL)}.\n{report.strip()[-600:]}"
                    )
                if not _ABOUT_THE_CODE.search(report) or _ABOUT_THE_MACHINE.search(report):
                    raise CompileError(report.strip()[-600:])
                # The cause may be a header of the project's that hides one of the toolchain's, and that the copy lacks.
                read = _what_was_read(job, work)
                return Entry(read | {"error": report[-200_000:], "missing": _MISSING.findall(report)})
            if nvcc.unassembled:
                ptx, flags = nvcc.unassembled
                return Entry(_what_was_read(job, work) | {"ptxas_flags": flags}, ptx.encode())
            ptx = "".join(file.read_text(encoding="utf-8") for file in work.glob("kept/*.ptx"))
            facts = _what_was_read(job, work) | read_resources(report) | {"opcodes": opcodes(ptx)}
            facts |= {"exposed_to": exposed_to(ptx), "bounds": declared_bounds(ptx), "kernels": registers_used(report)}
            if job.whole:
                facts["report"] = "".join(_PTXAS_REPORT.findall(report))
            if job.whole and job.whole.mode == "-ptx":
                return Entry(facts, nvcc.public_ptx(work / "object.o").encode())
            return Entry(facts, (work / "object.o").read_bytes())

    def _run(self, job: CompileJob, arguments: list[str], work: Path, nvcc: Nvcc) -> tuple[int, str]:
        aliases = nvcc.aliases | {str(work): "."}
        # In a file, since nvcc would split a path at its commas.
        quoted = (re.sub(r"\W", r"\\\g<0>", f"-ffile-prefix-map={path}={alias}") for path, alias in aliases.items())
        # Then every header keeps the link that it was found through.
        spelling = ["-fno-canonical-system-headers"] if job.whole else []
        (work / "aliases").write_text("\n".join([*quoted, *spelling]), encoding="utf-8")
        if job.whole.tool == "nvcc" if job.whole else job.source.endswith(".cu"):
            stops = "-cubin" in arguments and not job.whole
            return nvcc.run(["-Xcompiler=@aliases", "-Xptxas=-v", *arguments], stops_at_ptxas=stops)
        compiler = job.toolchain.host.tool("gcc" if job.source.endswith(".c") and not job.whole else "g++")
        return self._children.run(
            [compiler, "@aliases", "-MD", "-MF", "read.d", *arguments], cwd=work, env=job.toolchain.env
        )


def _copy(job: CompileJob, work: Path) -> None:
    def copy_of(path: str) -> Path:
        return work / "copy" / path.lstrip("/")

    for folder in (*job.links.values(), *job.folders.values(), *map(os.path.dirname, [*job.files, *job.folders])):
        copy_of(folder).mkdir(parents=True, exist_ok=True)
    for link, folder in job.links.items():
        (work / link).symlink_to(copy_of(folder))
    for spelled, real in job.folders.items():
        if spelled != real:
            copy_of(spelled).symlink_to(copy_of(real))
    for path, (data, number) in job.files.items():
        copy_of(path).write_bytes(data)
        os.utime(copy_of(path), (number, number))  # `#pragma once` tells files apart by their times
    for path, text in job.texts.items():
        (work / path).parent.mkdir(exist_ok=True)
        (work / path).write_bytes(os.fsencode(text))


def _what_was_read(job: CompileJob, work: Path) -> dict[str, Any]:
    read = {path for rule in work.glob("*.d") for path in _dependencies(os.fsdecode(rule.read_bytes()))}
    homes = (toolchains_folder(), toolchains_folder().resolve(), job.toolchain.home, work)
    own = tuple(f"{folder}/" for folder in (*homes, *job.links))
    outside = sorted(path for path in read if os.path.isabs(path) and not path.startswith(own))
    locked = [path for path in read if "/" in path and not path.startswith(own[len(homes) :]) and path not in outside]
    used = [each.name for each in job.headers if any(path.startswith(each.name) for path in locked)]
    facts = {"missing": outside, "system": _included_as(locked, own[: len(homes)], work), "used": used}
    return facts | ({"read": sorted(path for path in read if path.startswith(own[len(homes) :]))} if job.whole else {})


def _included_as(locked: list[str], homes: tuple[str, ...], work: Path) -> list[str]:
    """The names under which an include folder could take one of these headers' place, or answer their questions."""
    spelled: set[str] = set()
    names: set[str] = set()
    for path in filter(lambda path: (work / path).is_file(), locked):
        text = (work / path).read_bytes()
        spelled.update(map(os.fsdecode, _INCLUDED.findall(text)))
        names.update(map(os.fsdecode, _ASKED_FOR.findall(text)))
    for path in locked:
        home = next(filter(path.startswith, homes), "")
        parts = path.removeprefix(home).split("/")
        endings = {"/".join(parts[start:]) for start in range(1, len(parts))}
        # If no header spells it out, as when a macro names it, any end of its path may be the name.
        names |= endings & spelled or endings
    return sorted(name for name in names if ".." not in name and not name.startswith("/"))


def _dependencies(rule: str) -> set[str]:
    words = re.findall(r"(?:\\ |\S)+", rule.partition(":")[2].replace("\\\n", " "))
    return {re.sub(r"\\([ #])|\$(\$)", r"\1\2", word).removeprefix("./") for word in words}
