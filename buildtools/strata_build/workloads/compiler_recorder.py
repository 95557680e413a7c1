"""The process that a recorded workload gets when it starts nvcc, c++ or cuobjdump."""

import os
import site
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from strata_kernels.errors import ExplainedError
from strata_kernels.format.compiler_runs import PROBES, path_of
from strata_kernels.format.digests import digest_of_file
from strata_kernels.format.recording import CompilerRun, RecordingWriter
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.compilers.commands import Command, read_command
from strata_kernels.interop.compilers.describing import Describer
from strata_kernels.interop.compilers.outputs import Notes, ObjectNote, write_output
from strata_kernels.interop.compilers.steps import Compile
from strata_kernels.interop.toolkit import Toolkit, become, plain_environment, tool_of
from strata_matrix import Cell, find_cell

if TYPE_CHECKING:
    from strata_build.toolchains import CudaToolchain

# In the lines of nvcc's own. Inductor asks every time, which must not install a toolchain.
_BANNER = """\
nvcc: NVIDIA (R) Cuda compiler driver
Copyright (c) NVIDIA Corporation
Built on a date that the lock does not hold
Cuda compilation tools, release {version}, V{release}
Build cuda_{version}.r{version}
"""


class Session(NamedTuple):
    launches: str  # the file that lines are appended to
    refusals: str
    notes: str  # a folder
    project: str
    since: float
    cell: str
    on_gpu: bool
    is_own_card: bool
    import_paths: list[str]  # strata-build's own, for its dependencies and the packages that hold headers


def main(folder: str, script: str, *words: str) -> int:
    try:
        return _Recorder(Toolkit.at(folder), script, list(words)).run()
    except ExplainedError as error:
        print(f"{tool_of(script)} (strata-build record): error: {error}", file=sys.stderr)
        return 1


class _Recorder:
    """With a GPU and an nvcc, that one compiles. Otherwise the locked one does, and the build reuses its work."""

    def __init__(self, toolkit: Toolkit, script: str, words: list[str]) -> None:
        self._session = session = Session(*toolkit.arguments)
        sys.path += [entry for entry in session.import_paths if entry not in sys.path]
        self._script = script
        self._tool = tool_of(script)
        self._words = words
        self._real = toolkit.real[script]
        self._is_locked = not (session.on_gpu and toolkit.real["bin/nvcc"])
        self._notes = Notes(session.notes)
        cell = find_cell(session.cell)
        assert cell
        self._cell: Cell = cell
        if not session.is_own_card:  # for -arch=native
            os.environ["STRATA_KERNELS_AS"] = cell.arch.name

    def run(self) -> int:
        words = self._words
        if self._tool == "nvcc" and self._is_locked and words in (["--version"], ["-V"]):
            toolchain = self._toolchain()
            sys.stdout.write(_BANNER.format(version=toolchain.version, release=toolchain.release))
            return 0
        if self._tool == "cuobjdump" or (len(words) == 1 and words[0] in PROBES[self._tool]):
            become(self._plain())
        notes = (self._notes.about(word) for word in words if word.endswith(".o"))
        is_ours = self._tool == "nvcc" or any(note and tool_of(note.script) == "nvcc" for note in notes)
        command = line = None
        try:
            command = read_command(self._tool, words, os.getcwd(), os.environ)
            describer = Describer(self._notes, self._session.project, self._session.since)
            line = describer.run_of(command) if is_ours else None
            refusal = ""
        except NotAValueError as error:
            refusal = str(error) if is_ours else ""
        if not (command and line and self._is_locked and self._build(command, line)):
            status = subprocess.run(self._plain(), env=plain_environment(), check=False).returncode
            if status:
                return status
        if refusal:
            names = [os.path.basename(word) for word in words if word.endswith((".cu", ".o"))][:1]
            with open(self._session.refusals, "ab", buffering=0) as file:
                file.write(
                    os.fsencode(f"A run of {' on '.join([self._tool, *names])} cannot be recorded: {refusal}.\n")
                )
        if command:
            self._keep(command, line)
        return 0

    def _plain(self) -> list[str]:
        """The command, for the tool that this machine has or else the locked one."""
        if self._real:
            return [*self._real, *self._words]
        toolchain = self._toolchain()
        if self._tool == "nvcc":
            return [*toolchain.nvcc_command(), *self._words]
        return [str(toolchain.host.tool("g++") if self._tool == "c++" else toolchain.tool(self._tool)), *self._words]

    def _toolchain(self) -> "CudaToolchain":
        from strata_build.toolchains import cuda_toolchain

        return cuda_toolchain(self._cell)

    def _build(self, command: Command, line: CompilerRun) -> bool:
        """False if it fails. The plain command then says why, in the words that the program expects."""
        site.main()  # for packages that are installed in editable form
        from strata_build.compilers.tools import local_tools
        from strata_build.kinds.compiler_run.building import build_run
        from strata_kernels.processes.children import EXTENSION_TIME_LIMIT, CompileError

        try:
            with local_tools(EXTENSION_TIME_LIMIT) as tools:
                built = build_run(line, Path(self._session.project), self._cell, tools)
        except (CompileError, ExplainedError):
            return False
        read = []
        for path, compiled in zip(command.inputs, built.compiles, strict=True):
            if path in command.sources:
                folders = Compile(command, path).folders
                read += [path_of(file, folders) for file in compiled.reads.files]
        write_output(command, built.output.data, read)
        return True

    def _keep(self, command: Command, line: CompilerRun | None) -> None:
        if line:
            RecordingWriter(self._session.launches).append(line, self._cell.arch.name)
        if os.path.isfile(command.output) and (line or command.product == "object"):
            recorded = asdict(line.compiles[0]) if line else None
            source = digest_of_file(command.inputs[0])
            note = ObjectNote(
                digest_of_file(command.output), self._script, self._words, command.folder, source, False, recorded
            )
            self._notes.keep(command.output, note)
