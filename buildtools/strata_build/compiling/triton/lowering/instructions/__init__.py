"""Lowerings of single PTX instructions."""

import re
from collections.abc import Callable
from typing import NamedTuple

_STATEMENT = re.compile(
    r"//[^\n]*|(?<![\w.%$@!])(?:@(!?%?\w+)\s+)?([a-z]\w*(?:\.[\w:]+)+)\s*((?:[^;{}\n]|\{[^;{}\n]*\})*);"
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


def rewrite_instructions(ptx: str, rewrite: Callable[[Instruction], str | None]) -> str | None:
    """The new PTX, or None if `rewrite` gave None for every instruction. Inline assembly is included."""

    def replacement(found: re.Match[str]) -> str:
        if not found[2]:
            return found[0]
        operands = [operand.strip() for operand in _OPERAND.findall(found[3])]
        new = rewrite(Instruction(found[1] or "", found[2].split("."), operands))
        return found[0] if new is None else new

    rewritten = _STATEMENT.sub(replacement, ptx)
    return None if rewritten == ptx else rewritten
