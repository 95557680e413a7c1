"""Puts a command's compiles and its link into words that are the same on every machine."""

import os
import re
from collections.abc import Iterator, Sequence

from strata_kernels.format.compiler_runs import CompilerStep
from strata_kernels.format.digests import digest, digest_of_file
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.compilers.commands import TAKES_FILE, TAKES_FOLDER, Command, Option
from strata_kernels.interop.extensions.private import without_comments_on_paths, without_line_paths
from strata_kernels.interop.toolchain_folders import is_c_librarys, is_cudas
from strata_kernels.interop.toolkit import is_stand_in

# The build's links to CUDA's include folder, and to CCCL's within it.
CUDA_LINK = "cuda0"
CCCL_LINK = "cuda1"
_WHOLE_INCLUDE = re.compile(r"""(?m)^([ \t]*#[ \t]*include[ \t]*)["<](/[^">\n\0]+)[">]""")
_FOR_DEVICE_LINK = ("-arch", "-code", "-gencode", "-rdc")


def public_text(data: bytes) -> bytes:
    """A source as a recording holds it, and as it is hashed."""
    return os.fsencode(without_comments_on_paths(without_line_paths(os.fsdecode(data))))


def compile_step(tool: str, product: str, flags: Sequence[str], name: str, text: bytes) -> CompilerStep:
    return CompilerStep(tool, product, list(flags), [os.path.splitext(name)[1], digest(text)], name)


class Compile:
    """One source of a command. A header that it includes by a whole path is then beside it, in `.folder1` or so."""

    def __init__(self, command: Command, source: str) -> None:
        self.command = command
        self.source = source
        self.folders = [os.path.realpath(os.path.dirname(source))]
        self.include: list[str] = []  # the links that are on an include path
        self.forced: list[str] = []  # files that a flag includes
        flags = [word for option in command.options for word in self._words(*option)]
        with open(source, "rb") as file:
            self.original = file.read()
        self.text = public_text(os.fsencode(_WHOLE_INCLUDE.sub(self._beside, os.fsdecode(self.original))))
        self.step = compile_step(command.tool, command.product, flags, os.path.basename(source), self.text)

    def _link(self, folder: str) -> str:
        if (real := os.path.realpath(folder)) not in self.folders:
            self.folders.append(real)
        return f"folder{self.folders.index(real)}"

    def _file(self, path: str) -> str:
        return f"{self._link(os.path.dirname(path))}/{os.path.basename(path)}"

    def _beside(self, line: re.Match[str]) -> str:
        return f'{line[1]}".{self._file(line[2])}"'

    def _words(self, name: str, value: str | None) -> Iterator[str]:
        path = os.path.join(self.command.folder, value or "")
        if name in TAKES_FOLDER:
            yield from self._folder(name, path)
        elif name in TAKES_FILE and os.path.isfile(path):
            self.forced.append(self._file(path))
            yield from (name, self.forced[-1])
        else:
            yield from _spelled(name, value)

    def _folder(self, name: str, path: str) -> list[str]:
        """One that does not exist counts too, since it may on another machine."""
        if is_c_librarys(path):
            return []
        home, found, within = os.path.normpath(path).rpartition("/include")
        if is_cudas(path) or (found and is_stand_in(home.partition("/targets/")[0])):
            if within not in ("", "/cccl"):
                raise NotAValueError(f"it searches include{within} of the toolkit")
            return [name, CCCL_LINK if within else CUDA_LINK]
        link = self._link(path)
        self.include += [link] if link not in self.include else []
        return [name, link]


def _spelled(name: str, value: str | None) -> list[str]:
    if (name, value) == ("-arch", "native"):
        from strata_kernels.runtime.cache import replayed_arch
        from strata_kernels.runtime.driver import native_archs

        numbers = {arch.number} if (arch := replayed_arch()) else set(native_archs())
        if len(numbers) != 1:
            raise NotAValueError("it has -arch=native, and this machine has not just one kind of GPU")
        value = f"sm_{numbers.pop()}"
    if value is None:
        return [name]
    if name in (*TAKES_FILE, "-x"):
        return [name, value]
    return [name + value] if len(name) == 2 else [f"{name}={value}"]


def link_flags(command: Command) -> list[str]:
    """Where the libraries lie is left out. They are shared ones, of which a link takes only the names."""
    options: list[Option] = [each for each in command.options if each[0] in _FOR_DEVICE_LINK]
    options += [("-l", name) for name in dict.fromkeys(command.libraries)]
    return [word for option in options for word in _spelled(*option)]


def link_step(command: Command, compiles: Sequence[Compile]) -> CompilerStep:
    keys = {each.source: each.step.key for each in compiles}
    inputs = [keys.get(path) or digest_of_file(path) for path in command.inputs]
    return CompilerStep(command.tool, command.product, link_flags(command), inputs, os.path.basename(command.inputs[0]))
