"""The process that an activated program gets when it starts nvcc, c++ or cuobjdump.

It is apart from the program's, which may wait for it in native code, with the interpreter locked.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from strata_kernels.activation.compiler_log import LEFT_OUT, MISSED, SERVED, tell
from strata_kernels.activation.compiler_runs import HeldRuns
from strata_kernels.errors import CacheError, MissError, StrataError, UnsupportedError
from strata_kernels.format.digests import digest, digest_of_file
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.compilers.commands import Command, read_command
from strata_kernels.interop.compilers.outputs import Notes, ObjectNote, write_output
from strata_kernels.interop.toolkit import Toolkit, become, plain_environment, tool_of
from strata_matrix import Version
from strata_matrix.tuples import NamedTuple


class Policy(NamedTuple):
    """What the activation has decided."""

    cells: list[str]  # their folders
    driver: str  # its CUDA version, if there is one
    may_compile: bool
    strict: list[str]
    recording: str | None


def main(folder: str, script: str, *words: str) -> int:
    try:
        return _StandIn(Toolkit.at(folder), script, list(words)).run()
    except (StrataError, OSError) as error:
        print(f"{tool_of(script)} (strata-kernels): error: {error}", file=sys.stderr)
        return 1


class _StandIn:
    def __init__(self, toolkit: Toolkit, script: str, words: list[str]) -> None:
        self._toolkit = toolkit
        self._policy = policy = Policy(*toolkit.arguments)
        self._script = script
        self._tool = tool_of(script)
        self._words = words
        self._real = toolkit.real[script]
        self._notes = Notes()
        driver = Version.parse(policy.driver) if policy.driver else None
        self._held = HeldRuns([Manifest(folder) for folder in policy.cells], driver)

    def run(self) -> int:
        words = self._words
        if self._tool == "cuobjdump":
            return self._dump()
        if self._real and not any(map(os.path.isfile, words)):  # such as --help
            become([*self._real, *words])
        command = None
        try:
            command = read_command(self._tool, words, os.getcwd(), os.environ)
            served = self._held.serve(command)
        except NotAValueError as error:
            return self._miss(MissError(f"No wheel can hold this command of {self._tool}'s: {error}."), command)
        except (MissError, CacheError) as error:
            return self._miss(error, command)
        write_output(command, served.data, served.read)
        self._note(command, digest(served.data), is_served=True)
        sys.stderr.write(served.said)
        tell(SERVED, served.row.name)
        return 0

    def _dump(self) -> int:
        if self._real:
            become([*self._real, *self._words])
        files = [word for word in self._words if not word.startswith("-")]
        flags = " ".join(word for word in self._words if word.startswith("-"))
        if len(files) != 1 or (answer := self._held.dump(flags, files[0])) is None:
            raise MissError(f"No wheel holds what `cuobjdump {flags}` says of that, and this machine has no cuobjdump.")
        sys.stdout.write(answer)
        return 0

    def _note(self, command: Command, sha256: str, *, is_served: bool) -> None:
        if command.product == "object":
            source = digest_of_file(command.inputs[0])
            self._notes.keep(
                command.output, ObjectNote(sha256, self._script, self._words, command.folder, source, is_served)
            )

    def _miss(self, error: StrataError, command: Command | None) -> int:
        policy = self._policy
        notes = [note for word in self._words if word.endswith(".o") and (note := self._notes.about(word))]
        files = (word for word in self._words if "." in word and word[0] != "-" and os.path.isfile(word))
        owners = self._held.projects_with(set(map(os.path.basename, files)))
        # The host's compiler has other users, such as Inductor.
        is_ours = self._tool == "nvcc" or bool(owners) or any(tool_of(note.script) == "nvcc" for note in notes)
        if is_ours:
            tell(LEFT_OUT if isinstance(error, UnsupportedError) else MISSED, str(error))
        is_refused = is_ours and (not policy.may_compile or not owners.isdisjoint(policy.strict))
        if is_ours and command and policy.recording:
            self._record(command, policy.recording)
        if is_refused:
            raise error
        if not self._real:
            cause = f"{error.cause} It cannot be compiled here instead, since this machine has no {self._tool}."
            raise MissError(cause, command=error.command)
        if not command or not (is_ours or policy.recording):
            become([*self._real, *self._words])
        return self._compile(command)

    def _compile(self, command: Command) -> int:
        import subprocess
        import tempfile

        with tempfile.TemporaryDirectory(prefix="strata-") as scratch:
            words = list(self._with_own_objects(scratch)) if command.product == "library" else self._words
            status = subprocess.run([*self._real, *words], env=plain_environment(), check=False).returncode
        if not status:
            self._note(command, digest_of_file(command.output), is_served=False)
        return status

    def _with_own_objects(self, scratch: str) -> Iterator[str]:
        """A wheel's object may need a later C++ runtime or another cudart than this machine's linker has."""
        for index, word in enumerate(self._words):
            note = self._notes.about(word) if word.endswith(".o") else None
            own = os.path.join(scratch, f"{index}.o")
            yield own if note and note.is_served and self._compile_again(note, own) else word

    def _compile_again(self, note: ObjectNote, output: str) -> bool:
        """False if this machine lacks the compiler or the source."""
        import subprocess

        try:
            source = read_command(tool_of(note.script), note.words, note.folder, os.environ).inputs[0]
        except NotAValueError:
            return False
        real = self._toolkit.real.get(note.script)
        if not real or digest_of_file(source) != note.source:
            return False
        again = [*real, *_writing_to(output, note.words)]
        return not subprocess.run(again, cwd=note.folder, env=plain_environment(), check=False).returncode

    def _record(self, command: Command, recording: str) -> None:
        from strata_kernels.format.recording import RecordingWriter
        from strata_kernels.interop.compilers.describing import Describer
        from strata_kernels.runtime.cache import replayed_arch
        from strata_kernels.runtime.driver import native_archs

        archs = [str(replayed_arch())] if replayed_arch() else [f"sm{number}" for number in native_archs()[:1]]
        with contextlib.suppress(NotAValueError):
            line = Describer(self._notes).run_of(command)
            for arch in archs if self._tool == "nvcc" or line.link else ():
                RecordingWriter(recording).append(line, arch)


def _writing_to(output: str, words: list[str]) -> list[str]:
    """The same compile, with another output and dependency file."""
    places = [index + 1 for index, word in enumerate(words) if word in ("-o", "--output-file")]
    moved = [output if index in places else word for index, word in enumerate(words)]
    depfiles = [index + 1 for index, word in enumerate(words) if word in ("-MF", "--dependency-output")]
    moved = [f"{output}.d" if index in depfiles else word for index, word in enumerate(moved)]
    return moved if places else [*moved, "-o", output]
