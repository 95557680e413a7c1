"""Rewrites a call's flags so that they name each folder by a link: `folder0`, `folder1` and so on."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.toolchain_folders import is_c_librarys, is_toolchains

# Each spelling of an option that takes a path, and the one that we pass on. Longer ones come before their prefixes.
_SPELLINGS = {
    "--include-directory-after": "-idirafter",
    "--include-directory": "-I",
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--pre-include": "-include",
    "--include": "-include",
    "--imacros": "-imacros",
    **{option: option for option in ("-I", "-isystem", "-iquote", "-idirafter", "-include", "-imacros")},
}
_TAKES_PATH = re.compile(rf"({'|'.join(_SPELLINGS)})(?!-)=?(.*)")
_TAKES_FILE = ("-include", "-imacros")
# These hand their value to another tool.
_WRAPPER = re.compile(r"(-Xcompiler|--compiler-options|-Xpreprocessor)(?:=(.*))?|(-Wp),(.*)")
# Compiling ignores these, and the build links by itself.
_FOR_THE_LINKER = re.compile(r"-L|--library-path|-Wl,|-Xlinker|--linker-options")


class Links:
    """`start` is the folder in which the compiler would run, if the program names one. Otherwise that one is empty."""

    def __init__(self, start: str | None = None) -> None:
        self._start = start
        self.folders: list[str] = []
        self.include: list[str] = []  # the links that are on an include path
        self.searched_first: set[str] = set()  # those of them that the environment cannot move further forward
        self.forced: list[str] = []  # files that a flag includes in every source
        # Each of the toolchain's folders that was left out, with each link that it came before.
        self.overtaken: list[tuple[str, str]] = []
        self._left_out: list[str] = []

    def link(self, folder: str) -> str:
        if (real := os.path.realpath(folder)) not in self.folders:
            self.folders.append(real)
        return f"folder{self.folders.index(real)}"

    def file(self, path: str) -> str:
        if not os.path.isfile(path):
            raise NotAValueError(f"there is no file {path}")
        return f"{self.link(os.path.dirname(path))}/{os.path.basename(path)}"

    def command(self, *parts: Sequence[str]) -> list[list[str]]:
        """The parts of one command, in their order, with links in the compiler's own options."""
        self._left_out = []
        return [list(self._direct(iter(part))) for part in parts]

    def wrapped(self, flags: Iterable[str]) -> list[str]:
        """With links in the options that are handed to another tool too, and with no path for the linker."""
        self._left_out = []
        kept = []
        words = iter(flags)
        for flag in words:
            if _FOR_THE_LINKER.match(flag):
                spelled = [flag, next(words, "")] if _FOR_THE_LINKER.fullmatch(flag) else [flag]
                kept += [] if "/" in spelled[-1] else spelled
            elif _WRAPPER.fullmatch(flag):
                kept += self._rewrapped(flag, words)
            else:
                kept.append(flag)
        # nvcc puts what it hands on before its own options.
        self.overtaken += [(folder, link) for folder in self._left_out for link in self.include]
        return kept

    def _direct(self, words: Iterator[str]) -> Iterator[str]:
        for flag in words:
            if _WRAPPER.fullmatch(flag) and not re.search("[=,]", flag):
                yield from (flag, next(words, ""))
            elif found := _TAKES_PATH.fullmatch(flag):
                value = found[2] or os.path.expanduser(next(words, ""))
                for path in [value] if os.path.exists(value) else value.split(","):  # nvcc takes lists
                    yield from self._option(_SPELLINGS[found[1]], path)
            else:
                yield flag

    def _rewrapped(self, flag: str, words: Iterator[str]) -> list[str]:
        wrapper, spelled, inner = _unwrap(flag, words)
        if inner and inner[-1] in _SPELLINGS:  # its path comes in the next wrapper
            _, more, rest = _unwrap(next(words, ""), words)
            spelled = spelled + more
            inner = inner + rest
        if not any(_TAKES_PATH.fullmatch(word) or word.startswith("-L/") for word in inner):
            return spelled
        linked = [word for word in self._direct(iter(inner)) if not word.startswith("-L/")]
        if wrapper == "-Xpreprocessor":
            return [each for word in linked for each in (wrapper, word)]
        if not linked:
            return []
        joined = ",".join(linked)
        return [f"-Wp,{joined}" if wrapper == "-Wp" else f"-Xcompiler={joined}"]

    def _option(self, option: str, path: str) -> list[str]:
        if self.is_link(path):
            return [option, path]
        whole = os.path.join(self._start or "", path)
        if option in _TAKES_FILE:
            if not os.path.isabs(path) and not (self._start and os.path.isfile(whole)):
                return [option, path]
            self.forced.append(self.file(whole))
            return [option, self.forced[-1]]
        if not (os.path.isabs(whole) and self.exists(whole)) or is_c_librarys(whole):
            return []
        if is_toolchains(whole):
            self._left_out.append(whole)
            return []
        link = self.link(whole)
        self.include = list(dict.fromkeys([*self.include, link]))
        if option in ("-I", "-isystem"):
            self.searched_first.add(link)
        self.overtaken += [(folder, link) for folder in self._left_out]
        return [option, link]

    def is_link(self, path: str) -> bool:
        """Whether a path was rewritten before. A program's own never was."""
        return False

    def exists(self, folder: str) -> bool:
        return os.path.isdir(folder)


def _unwrap(flag: str, words: Iterator[str]) -> tuple[str, list[str], list[str]]:
    """The wrapper's name, the words that spell it with its value, and the words that the other tool gets."""
    if not (found := _WRAPPER.fullmatch(flag)):
        raise NotAValueError("one of its flags hands on an include option without its path")
    wrapper = found[1] or found[3]
    value = found[2] if found[1] else found[4]
    spelled = [flag] if value is not None else [flag, value := next(words, "")]
    if wrapper == "-Xpreprocessor":
        return wrapper, spelled, [value]
    if wrapper == "-Wp":
        return wrapper, spelled, value.split(",")
    return wrapper, spelled, words_of(value.split(","))


def words_of(flags: Sequence[str]) -> list[str]:
    """Both loaders hand their flags to a shell, and so does nvcc."""
    try:
        return shlex.split(" ".join(flags))
    except ValueError:
        raise NotAValueError("one of its flags has a quote that is never closed") from None
