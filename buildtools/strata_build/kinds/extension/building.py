"""Builds one extension for a cell: once for each torch and each Python that its symbols tie it to."""

import functools
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from strata_build.compilers.linking import Linking, link
from strata_build.compilers.objects import Workspace
from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.shipping import Compilation, Demands, UnfitError, is_relocatable, shipped, undefined
from strata_build.compilers.source_jobs import Headers
from strata_build.compilers.tools import Tools
from strata_build.kinds.cuda_library import left_out_of
from strata_build.kinds.extension.planning import Extension, plan_extensions
from strata_build.kinds.protocol import BuildInputs, HostJob, Plan
from strata_build.store import Entry, key_of
from strata_build.toolchains import cuda_toolchain
from strata_build.toolchains.torches import LockedTorch, python_headers
from strata_kernels.audit.text import counted
from strata_kernels.format.entries import Library
from strata_kernels.format.recording import ExtensionCall
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.kinds import EXTENSION
from strata_matrix import BUILD_PLATFORM, Arch, Cell, Platform

_FOLDERS_OF_A_PATH = re.compile(r"""(?<![\w.)/])/(?:[^\s/"']+/)+""")
_PYTHONS_OWN = re.compile(r"_?Py[A-Z_]")
# All that the empty module around TORCH_LIBRARY ops needs. Both are in Python's stable ABI.
_EMPTY_MODULE = {"PyModule_Create2", "PyModuleDef_Init"}
_NVIDIA_PREFIXES = {"cublasLt": "cublasLt", "cublas": "cublas(?!Lt)", "cuda": "cu[A-Z]"}  # the others' is their name


def plan(inputs: BuildInputs, arch: Arch) -> Plan:
    extensions = plan_extensions(inputs.project, inputs.recording, arch)
    jobs = [HostJob(each.name, functools.partial(_build, each, inputs.tools)) for each in extensions]
    return Plan(counted(len(jobs), "extension") if jobs else "", host_jobs=jobs)


def _build(extension: Extension, tools: Tools, cell: Cell, platform: Platform) -> Outcome:
    call, table = extension.call, extension.table
    row = Library(
        EXTENSION.name, extension.name, extension.name, {}, loader=extension.loader, call=call.call if call else ""
    )
    if table and (absent := table.why_left_out(cell.arch, cuda_toolchain(cell).version, extension.defines, platform)):
        return Outcome((row._replace(left_out=absent),))
    if extension.refusal:
        reason = f"{extension.refusal}. Record it again"
        return Outcome((row._replace(left_out=reason),), warnings=(f"{row.name} is left out: {reason}.",))
    if platform != BUILD_PLATFORM:
        return left_out_of(platform, row, f"torch and TVM-FFI extensions are built for {BUILD_PLATFORM} alone")
    with tempfile.TemporaryDirectory(prefix="strata-") as embedded:
        for name, text in call.embedded.items() if call else ():
            Path(embedded, name).parent.mkdir(parents=True, exist_ok=True)
            Path(embedded, name).write_bytes(os.fsencode(text))
        try:
            outcomes = list(_Builder(extension, row, cell, Path(embedded), tools).builds())
        except CompileError as error:
            reason = str(error).replace(f"{embedded}/", "")
            if not (isinstance(error, UnfitError) and extension.may_be_left_out):
                return Outcome(failure=f"{extension.name} cannot be built for {cell}:\n    {reason}")
            for folder in sorted(map(str, extension.links.values()), key=len, reverse=True):
                reason = reason.replace(f"{folder}/", "")
            reason = _FOLDERS_OF_A_PATH.sub("", reason)
            reason = " ".join(reason.split())
            return Outcome((row._replace(left_out=reason),), warnings=(f"{row.name} is left out of {cell}: {reason}",))
    return Outcome(
        tuple(row for outcome in outcomes for row in outcome.rows),
        {name: data for outcome in outcomes for name, data in outcome.files.items()},
        tuple(warning for outcome in outcomes for warning in outcome.warnings),
    )


class _Builder:
    def __init__(self, extension: Extension, row: Library, cell: Cell, embedded: Path, tools: Tools) -> None:
        self._extension = extension
        self._row = row
        self._cell = cell
        self._tools = tools
        self._target = cell.arch.triton_target if extension.arch_specific else f"sm_{cell.arch.number}"
        links = {link: embedded / folder for link, folder in extension.links.items()}
        self._workspace = Workspace(
            cuda_toolchain(cell), links, extension.include, extension.forced, extension.texts, is_heavy=True
        )
        self._objects: dict[tuple[str, str | None, str | None], Entry] = {}  # by source, and the releases that it read

    def builds(self) -> Iterator[Outcome]:
        """The oldest releases come first, so that a build on a stable ABI serves all the others."""
        extension = self._extension
        cuda = self._cell.cuda
        for version in extension.torches or [""]:
            torch = LockedTorch(version, BUILD_PLATFORM) if version else None
            is_past = bool(torch and cuda.last_torch and torch.release > cuda.last_torch)
            if is_past and version != extension.torches[0]:
                return
            for python in extension.pythons or [""]:
                row, outcome = self._build(torch, python)
                if is_past and row.torch:
                    reason = (
                        f"torch {version} has no build for CUDA {cuda.major}. The last that has is {cuda.last_torch}"
                    )
                    warning = f"{row.name} is left out of {self._cell}: {reason}. Add that one to cache.torch."
                    yield Outcome((self._row._replace(left_out=reason),), warnings=(warning,))
                    return
                yield outcome
                if row.python != python:
                    break
            if not row.torch_commit:
                return

    def _build(self, torch: LockedTorch | None, python: str) -> tuple[Library, Outcome]:
        extension = self._extension
        table = self._extension.table
        objects = self._compile(torch, python)
        paths = tuple(place.path for place in extension.packaged)
        linking = Linking(
            self._cell, self._workspace.toolchain, self._target, is_relocatable(extension.flags), (), paths, True, torch
        )
        linked = link(objects, linking, self._tools)
        if nvidia := self._nvidia_libraries(linked):
            linked = link(objects, linking := replace(linking, nvidia=nvidia), self._tools)
        if missing := [name for name in linked.facts["unresolved"] if not (python and _PYTHONS_OWN.match(name))]:
            where = f"It is not in torch {torch.version}" if torch else "It is not in TVM-FFI"
            raise CompileError(
                f"{undefined(missing, linking, self._tools)} {where}, CUDA or the C++ runtime of manylinux_2_28, so "
                "the extension would not load. Add the source that defines it."
            )
        modules = [symbol.removeprefix("PyInit_") for symbol in linked.facts["modules"]]
        if table and modules and extension.name.rpartition(".")[2] not in modules:
            raise CompileError(
                f"It defines the module {modules[0]}, so it cannot be imported as {extension.name}. Rename the table, "
                "or write TORCH_EXTENSION_NAME in the source."
            )
        row = self._describe(objects, linked, torch, python)._replace(is_module=bool(modules))
        demands = (
            Demands(table.rules.instructions(self._cell.arch, extension.defines), table.min_cuda)
            if table
            else Demands(min_cuda=self._workspace.toolchain.version)
        )
        return row, shipped(row, objects, linked, linking, demands, self._tools)

    def _compile(self, torch: LockedTorch | None, python: str) -> list[Entry]:
        """A source that read no header of torch's, or none of Python's, is not compiled again for another."""
        extension = self._extension
        version = torch.version if torch else None
        headers = []
        if torch:
            headers = [
                Headers("torch", torch.component, ("torch/include", "torch/include/torch/csrc/api/include")),
                Headers("python", python_headers(python, torch.platform), (f"include/python{python}",)),
            ]

        def known(source: str) -> Entry | None:
            keys = ((source, for_torch, for_python) for for_torch in (version, None) for for_python in (python, None))
            return next((self._objects[key] for key in keys if key in self._objects), None)

        fresh = [source for source in extension.sources if not known(source)]
        flags = functools.partial(self._flags, extension.std or (self._facts(torch)["std"] if torch else ""))
        workspace = replace(self._workspace, headers=tuple(headers))
        compiled = Compilation(workspace, flags, self._cell, self._target, self._tools).objects(fresh)
        for source, entry in zip(fresh, compiled, strict=True):
            used = entry.facts["used"]
            self._objects[source, version if "torch" in used else None, python if "python" in used else None] = entry
        return list(filter(None, map(known, extension.sources)))

    def _flags(self, std: str, source: str) -> list[str]:
        if not source.endswith(".cu"):
            return ["-fPIC", *([f"-std={std}"] if not source.endswith(".c") else []), *self._extension.host_flags]
        has_std = any(re.match("--?std", flag) for flag in self._extension.flags)
        return ["-Xcompiler=-fPIC", *([f"-std={std}"] if not has_std else []), *self._extension.flags]

    def _facts(self, torch: LockedTorch) -> dict[str, str]:
        """Stored, so that a build whose objects are all stored downloads nothing."""
        return self._tools.store.produce(
            key_of("torch", torch.component.fingerprint), lambda: Entry(torch.facts())
        ).facts

    def _nvidia_libraries(self, linked: Entry) -> tuple[str, ...]:
        """Those whose functions it calls. Projects seldom list them, since torch has them loaded."""
        patterns = {name: _NVIDIA_PREFIXES.get(name, name) for name in self._cell.cuda.libraries if name != "cudart"}
        return tuple(
            name
            for name, prefix in patterns.items()
            if any(re.match(prefix, each) for each in linked.facts["unresolved"])
        )

    def _with_sources(self, row: Library, recorded: ExtensionCall, objects: list[Entry]) -> Library:
        """Adds what the runtime needs to see whether the plain compiler would still read the same files."""
        workspace = self._workspace
        reader = self._tools.reader
        roots = recorded.reads
        names = {name for entry in objects for name in entry.facts["names"] if not name.startswith("../folder")}
        system = {name for entry in objects for name in entry.facts["system"]}
        if home := workspace.folders.get("tvm_ffi"):  # the runtime counts its headers as the toolchain's
            whole = workspace.sources(roots, sorted(names), reader)
            own = (file for path, file in zip(whole.paths, whole.files, strict=True) if path.startswith(f"{home}/"))
            system |= {name for file in own for name in file.names}
        include = [workspace.folders[link] for link in recorded.include]
        names |= {name for name in system if any(reader.has(folder, name) for folder in include)}
        found = replace(workspace, include=tuple(recorded.include)).sources(roots, sorted(names), reader)
        return row._replace(
            sources=found.sha256,
            names=tuple(sorted(names)),
            digests=tuple(found.digests()),
            system=tuple(sorted(system)),
        )

    def _describe(self, objects: list[Entry], linked: Entry, torch: LockedTorch | None, python: str) -> Library:
        extension = self._extension
        row = self._row
        from_torch = linked.facts["from_torch"]
        # torch's stable ABI is its C functions alone.
        is_tied = any(not name.startswith(("aoti_torch_", "torch_")) for name in from_torch)
        if torch and from_torch:
            row = row._replace(
                torch=torch.version,
                torch_commit=self._facts(torch)["commit"] if is_tied else "",
                takes_cuda_types=any(
                    re.search("DeviceProperties|HandleE[vb]|blas_handle", name) for name in from_torch
                ),
            )
        if from_python := set(filter(_PYTHONS_OWN.match, linked.facts["unresolved"])):
            # Py_LIMITED_API hides this header.
            is_limited = not any("cpython/object.h" in entry.facts["system"] for entry in objects)
            binds_tensors = "libtorch_python.so" in linked.facts["needed"]
            is_stable = (from_python <= _EMPTY_MODULE or is_limited) and not binds_tensors
            row = row._replace(python=python + ("+" if is_stable else ""))
        if extension.call:
            row = self._with_sources(row, extension.call, objects)
        ties = {
            "torch": row.torch + ("+" if row.torch and not is_tied else ""),
            "Python": row.python,
            "TVM-FFI": extension.tvm_ffi,
        }
        listed = ", ".join(f"{name} {release}" for name, release in ties.items() if release)
        return row._replace(
            label=row.name + (f"[{listed}]" if listed else ""),
            tvm_ffi=extension.tvm_ffi,
            packaged=tuple((str(place.package), place.within) for place in extension.packaged),
        )
