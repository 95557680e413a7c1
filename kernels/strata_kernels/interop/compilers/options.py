"""The options of nvcc and c++ that a wheel can stand for. It is an allow-list: any other may read or write a file."""

import os
import re

from strata_kernels.format.signature import NotAValueError

# nvcc's short name for each, and its long one. Both take their value after `=` or in the next word.
_NVCC_VALUED = """
    arch gpu-architecture  code gpu-code  gencode generate-code  std std  x x  O optimize  D define-macro
    U undefine-macro  maxrregcount maxrregcount  ftz ftz  fmad fmad  prec-div prec-div  prec-sqrt prec-sqrt
    rdc relocatable-device-code  default-stream default-stream  diag-suppress diag-suppress  diag-warn diag-warn
    diag-error diag-error  Werror Werror  split-compile split-compile  Ofc Ofast-compile  dopt dopt  m machine
    static-global-template-stub static-global-template-stub  compress-mode compress-mode
    device-entity-has-hidden-visibility device-entity-has-hidden-visibility  ftemplate-depth ftemplate-depth
    ftemplate-backtrace-limit ftemplate-backtrace-limit  jtd jump-table-density
    Xcompiler compiler-options  Xptxas ptxas-options  Xcudafe Xcudafe  Xfatbin Xfatbin  Xlinker linker-options
    I include-path  isystem system-include  include pre-include  L library-path  l library  o output-file
    MF dependency-output  MT dependency-target-name  ccbin compiler-bindir  t threads  cudart cudart
"""
_NVCC_SWITCHES = """
    c compile  dc device-c  cubin cubin  ptx ptx  fatbin fatbin  shared shared  g debug  G device-debug
    w disable-warnings  lineinfo generate-line-info  use_fast_math use_fast_math  restrict restrict
    expt-relaxed-constexpr expt-relaxed-constexpr  expt-extended-lambda expt-extended-lambda
    extended-lambda extended-lambda  extra-device-vectorization extra-device-vectorization  no-compress no-compress
    res-usage resource-usage  err-no display-error-number  src-in-ptx source-in-ptx  noeh no-exceptions
    allow-unsupported-compiler allow-unsupported-compiler  Wreorder Wreorder
    forward-unknown-to-host-compiler forward-unknown-to-host-compiler
    Wno-deprecated-gpu-targets Wno-deprecated-gpu-targets  Wno-deprecated-declarations Wno-deprecated-declarations
    MD generate-dependencies-with-compile  MMD generate-nonsystem-dependencies-with-compile
    MP generate-dependency-targets
"""
_HOST_VALUED = "-isystem -iquote -idirafter -include -imacros -MF -MT -Xlinker -I -D -U -L -l -o -x"
_HOST_SWITCHES = ("-c", "-shared", "-MD", "-MMD", "-MP")
_JOINED = re.compile(r"(-[IDULlOt]|-m(?=64))(.+)", re.DOTALL)  # nvcc's that need no `=`
_HOST_FLAG = re.compile(r"-(O\w*|g\w*|w|s|W(?![alp],)[\w=+-]*|[fm][\w=.+-]+|std=[\w+]+|pthread|pipe|pedantic|[DU]\w.*)")
# These need a file, a library that no wheel brings, or the processor of the machine that compiles.
_HOST_EXCEPTIONS = re.compile(
    r"-f(profile|auto-profile|plugin|dump|lto|openmp|openacc|sanitize|module|use-ld|stack-usage|opt-info|test-cov"
    r"|syntax-only|pch|preprocessed).*|-gsplit.*|-m(arch|cpu|tune)=native"
)
_TOOLS_FLAG = re.compile(r"(?!--?(o|output-file|optf|options-file|apply-controls)(=|$))[\w=.:+-]+")
_LINKER_FLAG = re.compile(r"--(no-)?as-needed|-O\d|--gc-sections|-s|--(en|dis)able-new-dtags|--?rpath(=.*)?|/.*")


def _by_spelling(table: str) -> dict[str, str]:
    words = table.split()
    pairs = zip(words[::2], words[1::2], strict=True)
    return {spelling: f"-{short}" for short, long in pairs for spelling in (f"-{short}", f"--{long}")}


_VALUED = _by_spelling(_NVCC_VALUED)
_SWITCHES = _by_spelling(_NVCC_SWITCHES)


def read_options(tool: str, words: list[str]) -> list[tuple[str, str | None]]:
    """Each option by its short name, with its value if it takes one. An input file has no name."""
    found: list[tuple[str, str | None]] = []
    rest = iter(words)
    for word in rest:
        name, value = _of_nvcc(word) if tool == "nvcc" else _of_host(word)
        if value == "" and not (value := next(rest, "")):
            raise NotAValueError(f"its flag {word} has no value")
        found.append((name, value))
    return found


def _of_nvcc(word: str) -> tuple[str, str | None]:
    name, _, value = word.partition("=")
    if word in _SWITCHES:
        return _SWITCHES[word], None
    if name in _VALUED:
        return _VALUED[name], value
    if joined := _JOINED.fullmatch(word):
        return joined[1], joined[2]
    return _plain(word)


def _of_host(word: str) -> tuple[str, str | None]:
    if word in _HOST_SWITCHES:
        return word, None
    if word.startswith("-Wl,"):
        return "-Xlinker", word.removeprefix("-Wl,")
    name = next(filter(word.startswith, _HOST_VALUED.split()), None)
    return (name, word.removeprefix(name)) if name else _plain(word)


def _plain(word: str) -> tuple[str, str | None]:
    if word and not word.startswith(("-", "@")):
        return "", word
    _check(word, _is_host_flag(word))
    return word, None


def _is_host_flag(word: str) -> bool:
    return bool(_HOST_FLAG.fullmatch(word) and not _HOST_EXCEPTIONS.fullmatch(word))


def check_handed_on(name: str, value: str) -> None:
    """For an option whose value is flags of another tool's."""
    for word in filter(None, re.split(r"[,\s]+", value.replace('"', "").replace("'", ""))):
        if name == "-Xcompiler":
            _check(word, _is_host_flag(word))
        elif name == "-Xlinker":  # whose paths must be folders, for -rpath
            _check(word, bool(_LINKER_FLAG.fullmatch(word)) and not os.path.isfile(word))
        else:
            _check(word, bool(_TOOLS_FLAG.fullmatch(word)))


def _check(word: str, is_known: bool) -> None:
    if not is_known:
        raise NotAValueError(f"it has the flag {word.partition('/')[0]}, which no wheel can stand for")
