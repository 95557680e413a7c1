"""The instructions of PTX text, inline assembly included."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_COMMENT = r"//[^\n]*|/\*.*?\*/"
_STATEMENT = re.compile(
    rf'{_COMMENT}|"[^"\n]*"|(?<![\w.%$@!])(?:@(!?%?\w+)\s+)?([a-z]\w*(?:\.[\w:]+)+)'
    rf"((?:{_COMMENT}|[^;{{}}]|\{{[^;{{}}]*\}})*+);",
    re.DOTALL,
)
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


class Instruction(NamedTuple):
    guard: str  # its predicate, as in `%p1` or `!%p1`
    parts: list[str]  # its opcode and qualifiers
    operands: list[str]

    def without(self, *qualifiers: str) -> "Instruction":
        return self._replace(parts=[part for part in self.parts if part not in qualifiers])

    def guarded(self, *statements: str) -> str:
        """Other statements in its place, in a scope of their own. Their registers and labels start with `$s_`."""
        if not self.guard:
            return f"{{ {' '.join(statements)} }}"
        skip = self.guard[1:] if self.guard[0] == "!" else f"!{self.guard}"
        return f"{{ @{skip} bra $s_end; {' '.join(statements)} $s_end: }}"

    def __str__(self) -> str:
        return f"{f'@{self.guard} ' if self.guard else ''}{'.'.join(self.parts)} {', '.join(self.operands)};"


def read_instructions(ptx: str) -> Iterator[Instruction]:
    """Those that have a qualifier, which are all that compute a value."""
    return (instruction for _, instruction in _parsed(ptx))


def rewrite_instructions(ptx: str, rewrite: Callable[[Instruction], str | None]) -> str | None:
    """The new PTX, or None if `rewrite` gave None for every instruction. It gets those of `read_instructions`."""
    pieces: list[str] = []
    copied = 0
    for found, instruction in _parsed(ptx):
        if (new := rewrite(instruction)) is not None:
            pieces += ptx[copied : found.start()], new
            copied = found.end()
    rewritten = "".join([*pieces, ptx[copied:]])
    return None if rewritten == ptx else rewritten


@functools.lru_cache(maxsize=4)  # one lowering after another reads the same text
def _parsed(ptx: str) -> list[tuple[re.Match[str], Instruction]]:
    return [(found, _instruction(found)) for found in _STATEMENT.finditer(ptx) if found[2]]


def _instruction(found: re.Match[str]) -> Instruction:
    text = re.sub(_COMMENT, " ", found[3], flags=re.DOTALL) if "/" in found[3] else found[3]
    return Instruction(found[1] or "", found[2].split("."), [operand.strip() for operand in _OPERAND.findall(text)])
