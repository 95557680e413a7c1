"""Splits PTX into functions, declarations and statements. Operands stay text until a kernel is wanted."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from strata_build.simulator.errors import UnknownPtxError

NAME = r"[A-Za-z_$%][\w$]*"
_COMMENT = re.compile(r'("[^"\n]*")|(?<=\d )(// \S+ @\[.*)|//.*|/\*[\s\S]*?\*/')
_PIECE = re.compile(
    rf"""\s*(?:
        (?P<guard>@!?{NAME}\s+)?(?P<opcode>[a-z](?:[\w.]|::)*+)(?!\s*:)(?P<operands>[^;]*);
        | (?P<open>\{{) | (?P<close>\}}) | (?P<label>{NAME})\s*:
        | \.(?P<directive>version|target|address_size|file|loc)\b(?P<rest>[^\n]*)
        | \.section[^{{]*\{{[^}}]*\}}
        | (?:\.(?:visible|weak|extern)\s+)*\.(?P<kind>entry|func)\b(?P<header>[^{{;]*)(?P<end>[{{;])
        | (?P<declaration>\.[^;]*); | ; | (?P<other>\S+)
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(rf"\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{NAME})\s*(?:\((?P<parameters>[^)]*)\))?")
_DECLARATION = re.compile(
    r"\s*(?P<words>(?:\.(?:align\s+\w+|[\w:]+(?:\([^)]*\))?)\s*)+)(?P<names>[^=]*)(?:=(.*))?", re.S
)
_SPACES = ("reg", "global", "const", "shared", "local", "param")
_IGNORED = (".pragma", ".callprototype", ".calltargets")


class PtxPlace(NamedTuple):
    line: int  # of the PTX
    source: "SourceLine | None"


class SourceLine(NamedTuple):
    file: int
    line: int
    caller: "SourceLine | str | None"  # the outermost one, if it was inlined. Triton gives that as text


class Statement(NamedTuple):
    guard: str
    opcode: str
    operands: str
    place: PtxPlace

    def __str__(self) -> str:
        return " ".join(f"{self.guard} {self.opcode} {self.operands}".split())


class Variable(NamedTuple):
    name: str  # `%r<8>` stands for eight registers
    space: str
    type: str
    size: int  # in bytes; 0 for dynamic shared memory
    alignment: int
    initial: str


class Label(NamedTuple):
    name: str
    targets: tuple[str, ...] = ()  # if it names a table of branches


@dataclass
class Scope:
    items: "list[Statement | Variable | Label | Scope]" = field(default_factory=list)


class Function(NamedTuple):
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    directives: str
    body: Scope


@dataclass
class PtxModule:
    sha256: str  # of its text
    files: dict[int, str] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)


def parse(text: str) -> PtxModule:
    """Raises UnknownPtxError."""
    module = PtxModule(hashlib.sha256(text.encode()).hexdigest())
    text = _COMMENT.sub(lambda found: found[1] or found[2] or "\n" * found[0].count("\n"), text)
    top = Scope()
    scopes = [top]
    lines = _SourceLines()
    line = 1
    counted = 0
    for piece in _PIECE.finditer(text):
        items = scopes[-1].items
        if piece["opcode"]:
            line += text.count("\n", counted, piece.start("opcode"))
            counted = piece.start("opcode")
            guard = (piece["guard"] or "").strip()
            items.append(Statement(guard, piece["opcode"], piece["operands"], PtxPlace(line, lines.current)))
        elif piece["directive"] == "loc":
            lines.move_to(piece["rest"])
        elif piece["directive"]:
            _read_directive(module, piece["directive"], piece["rest"])
        elif piece["label"]:
            items.append(Label(piece["label"]))
        elif piece["open"]:
            scopes.append(Scope())
            items.append(scopes[-1])
        elif piece["close"]:
            scopes.pop()
        elif piece["end"] == "{":
            function = _read_header(piece["header"], is_kernel=piece["kind"] == "entry")
            module.functions[function.name] = function
            scopes.append(function.body)
            lines.current = None
        elif piece["declaration"]:
            _declare(scopes[-1], piece["declaration"])
        elif piece["other"]:
            raise UnknownPtxError(f"the text `{piece['other'][:60]}`, which is not PTX as the simulator knows it")
    module.variables += [item for item in top.items if isinstance(item, Variable)]
    return module


def bits_of(type_name: str) -> int:
    if not (found := re.fullmatch(r"(?:[bsuf]|bf)(8|16|32|64)(x2)?|pred", type_name)):
        raise UnknownPtxError(f"a variable of the type .{type_name}")
    return int(found[1] or 8) * (2 if found[2] else 1)


class _SourceLines:
    def __init__(self) -> None:
        self.current: SourceLine | None = None
        self._known: dict[tuple[str, ...], SourceLine] = {}

    def move_to(self, rest: str) -> None:
        file, line, column = re.findall(r"\d+", rest)[:3]
        caller: SourceLine | str | None = None
        if inlined := re.search(r"inlined_at (\d+) (\d+) (\d+)", rest):
            outer = self._known.get(inlined.groups()) or SourceLine(int(inlined[1]), int(inlined[2]), None)
            caller = outer.caller or outer
        elif callers := re.findall(r"@\[ (\S+:\d+):\d+", rest):
            caller = callers[-1]
        if line != "0":  # what the compiler merged from several lines keeps the last one
            self.current = self._known[file, line, column] = SourceLine(int(file), int(line), caller)


def _read_directive(module: PtxModule, name: str, rest: str) -> None:
    if name == "file":
        module.files[int(rest.split()[0])] = "/".join(re.findall(r'"([^"]*)"', rest))
    elif name == "address_size" and rest.strip() != "64":
        raise UnknownPtxError("32-bit addresses")


def _read_header(text: str, *, is_kernel: bool) -> Function:
    header = _HEADER.match(text)
    if not header:
        raise UnknownPtxError(f"a function that starts `{text.strip()[:60]}`")
    results, parameters = (
        [variable for each in (header[part] or "").split(",") if each.strip() for variable in _variables(each)]
        for part in ("results", "parameters")
    )
    return Function(header["name"], is_kernel, results, parameters, text[header.end() :], Scope())


def _declare(scope: Scope, text: str) -> None:
    if text.startswith(".branchtargets") and isinstance(label := scope.items[-1], Label):
        scope.items[-1] = label._replace(targets=tuple(re.findall(NAME, text)[1:]))
    elif not text.startswith(_IGNORED):
        scope.items += _variables(text)


def _variables(text: str) -> Iterator[Variable]:
    found = _DECLARATION.fullmatch(text)
    words = re.findall(r"\.(\w+)", found["words"]) if found else []
    space = next((word for word in words if word in _SPACES), None)
    if not found or not space or {"v2", "v4"} & set(words):
        raise UnknownPtxError(f"the declaration `{' '.join(text.split())[:80]}`")
    type_name = next((word for word in words if re.fullmatch(r"b?[bsuf]\d+(x2)?|pred", word)), words[-1])
    element = bits_of(type_name) // 8
    # After `.ptr`, an alignment is that of what the parameter points to.
    aligned = re.search(r"\.align\s+(\w+)", found["words"].partition(".ptr")[0])
    initial = (found[3] or "").strip()
    for name in found["names"].split(","):
        size = element
        for length in re.findall(r"\[\s*(\w*)\s*\]", name):
            size *= int(length, 0) if length else initial.count(",") + bool(initial)
        alignment = int(aligned[1], 0) if aligned else element
        yield Variable(name.partition("[")[0].strip(), space, type_name, size, alignment, initial)
