"""Finds what is the recorder's own in an extension's flags and sources: its paths, and its environment's values."""

import os
import re
from collections.abc import Iterable, Mapping

from strata_kernels.format.sources import names_in

NVCC_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_ABSOLUTE_LINE = r"""(?m)^([ \t]*#[ \t]*(?:line[ \t]+)?\d+[ \t]+")/(?:[^"\n]*/)?"""
_PATH = re.compile(r"(?:/[^\s/\"'<>()\\,;:*]+){2,}")
# Every Linux machine has these, so they tell nothing of one.
_COMMON = ("/dev/", "/proc/", "/sys/", "/etc/", "/bin/", "/lib/", "/lib64/", "/usr/")
_HOMES = ("/home/", "/root/", "/Users/")  # private, even if they are another machine's
# A slash that follows a name or a bracket is a division, or lies inside a relative path.
_WITHOUT_PATH = re.compile(r"[^/]*|(?:-D|[\w.])(?:[^/]|(?<=[\w).])/)*")
_HANDED_ON = re.compile(r"(?:-Xcompiler=|--compiler-options=|-Wp,)(.*)")
_LITERAL_OR_COMMENT = re.compile(
    r"""R"([^\s(]*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|(?P<comment>//[^\n]*|/\*.*?\*/)""", re.DOTALL
)
# nvcc's switches, with no free text.
_SWITCH = re.compile(
    r"""-[gGw]|-O\d|\d{1,3}|true|false|c\+\+\d\d|per-thread|-fPIC|-fopenmp|-v
    |--?(use_fast_math|lineinfo|generate-line-info|allow-unsupported-compiler|expt-relaxed-constexpr|verbose
        |(expt-)?extended-lambda|ftz|fmad|prec-div|prec-sqrt|maxrregcount|std|rdc|relocatable-device-code|restrict
        |default-stream|diag-suppress|split-compile|extra-device-vectorization|Wno-deprecated-(gpu-targets|declarations)
        |forward-unknown-to-host-compiler|Xcompiler|compiler-options|Xptxas|ptxas-options|Xfatbin|compress-all)
    |-I|-isystem|-iquote|-idirafter|-include|-imacros|folder\d+(/.*)?|-DNDEBUG|-[DU]__CUDA_NO_[A-Z0-9_]+__""",
    re.VERBOSE,
)
_SMALL_MACRO = re.compile(r"-[DU](\w+)(?:=\d{1,5})?")


def path_in_flags(flags: Iterable[str]) -> str | None:
    """A flag that may hold an absolute path. A slash is harmless only in a macro's arithmetic or a relative path."""
    for flag in flags:
        handed_on = _HANDED_ON.fullmatch(flag)
        words = re.split(r",|\s(?=-)", handed_on[1] if handed_on else flag) if "/" in flag else []
        if not all(map(_WITHOUT_PATH.fullmatch, words)):
            return flag
    return None


def holds_private_path(text: str) -> bool:
    included = (name for name in names_in(text) if os.path.isabs(name))
    return any(map(_is_private, _PATH.finditer(text))) or not all(name.startswith(_COMMON) for name in included)


def without_line_paths(text: str) -> str:
    """`#line` gives `__FILE__` its value, and the file's name is enough for that."""
    return re.sub(_ABSOLUTE_LINE, r"\1", text)


def without_paths_in_comments(source: str) -> str:
    def shorten(path: re.Match[str]) -> str:
        return os.path.basename(path[0]) if _is_private(path) else path[0]

    return _LITERAL_OR_COMMENT.sub(lambda each: _PATH.sub(shorten, each[0]) if each["comment"] else each[0], source)


def without_comments_on_paths(source: str) -> str:
    """Empties each comment that holds a private path, since where a path with spaces ends cannot be told."""

    def emptied(found: re.Match[str]) -> str:
        comment = found["comment"]
        if not (comment and any(map(_is_private, _PATH.finditer(comment)))):
            return found[0]
        line_ends = "".join(re.findall(r"\\?\r?\n|\\\r?\Z", comment))
        return f"//{line_ends}" if comment.startswith("//") else f"/*{line_ends} */"

    return _LITERAL_OR_COMMENT.sub(emptied, source)


def _is_private(found: re.Match[str]) -> bool:
    path = found[0]
    if path.startswith(_COMMON):
        return False
    follows_a_name = found.string[found.start() - 1 : found.start()].isalnum()
    if path.startswith(_HOMES) and not follows_a_name:
        return True
    return os.path.exists("/".join(path.split("/")[:3]))


def private_variable(flags_by_variable: Mapping[str, list[str]], sources: Iterable[str]) -> str | None:
    """A variable whose flags hold free text. A small number for a macro that the sources name is not."""
    text = "\n".join(sources)

    def is_plain(flag: str) -> bool:
        if macro := _SMALL_MACRO.fullmatch(flag):
            return bool(_SWITCH.fullmatch(flag) or re.search(rf"\b{macro[1]}\b", text))
        return all(map(_SWITCH.fullmatch, re.split("[=,]", flag)))

    return next((name for name, flags in flags_by_variable.items() if not all(map(is_plain, flags))), None)
