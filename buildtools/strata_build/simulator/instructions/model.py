"""The form of an instruction, its meaning, and the means by which a row of the table gets from one to the other."""

import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from strata_build.simulator.instructions.types import TYPES, Type


class Form(NamedTuple):
    """All that decides an instruction's native code."""

    opcode: str
    widths: tuple[int, ...]  # how many values each operand holds. An address holds one
    selectors: tuple[str, ...] = ()  # for each value, such as the b0 of `%r1.b0`


class Flow(enum.IntEnum):
    """What the engine does around an instruction. As `Flow` in native/machine.h."""

    PLAIN = 0
    STORE = 1
    BRANCH = 2
    EXIT = 3
    MEMBERS = 4  # it waits for the lanes that its last value names
    WHOLE_WARP = 5
    MEMBERS_ANYWHERE = 6  # they may be at other instructions of the same form
    WHOLE_WARP_ANYWHERE = 7


class Semantics(NamedTuple):
    code: str  # the body of a C++ function of `warp`, `op` and `mask`
    results: Sequence[Type]  # of its first values
    sources: Sequence[Type]  # of the others
    flow: Flow = Flow.PLAIN


class NotThisFormError(Exception):
    """A row does not cover the form that it was given."""


class Modifiers:
    """An opcode's modifiers, which a row takes one by one. If it leaves any, the form is refused."""

    def __init__(self, form: Form) -> None:
        self.name, *self.left = form.opcode.split(".")
        self.widths = form.widths
        self.selectors = form.selectors
        self.uses_selectors = False

    def take(self, *choices: str) -> str:
        """The first of the opcode's modifiers that is among these, or an empty string."""
        found = next((each for each in self.left if each in choices), "")
        if found:
            self.left.remove(found)
        return found

    def has(self, *choices: str) -> bool:
        return bool(self.take(*choices))

    def need(self, *choices: str) -> str:
        if not (found := self.take(*choices)):
            raise NotThisFormError
        return found

    def type(self, *choices: str) -> Type:
        return TYPES[self.need(*choices)]


Row = Callable[[Modifiers], Semantics]


class Rows(list[tuple[Collection[str], Row]]):
    def of(self, *names: str) -> Callable[[Row], Row]:
        def add(row: Row) -> Row:
            self.append((names, row))
            return row

        return add


def require(holds: object) -> None:
    if not holds:
        raise NotThisFormError


def each_lane(results: Sequence[Type], sources: Sequence[Type], statements: str) -> Semantics:
    """The statements have one lane's sources as the bits x0, x1 and so on, and set its results' bits y0, y1."""
    ins = list(enumerate(sources))
    outs = list(enumerate(results))
    lines = [
        *(f"Source<{kind.raw}> in{i}(warp, op, {len(results) + i});" for i, kind in ins),
        *(f"Result<{kind.raw}> out{i};" for i, kind in outs),
        "EACH_LANE {",
        *(f"{kind.raw} x{i} = in{i}[lane];" for i, kind in ins),
        *(f"{kind.raw} y{i} = 0;" for i, kind in outs),
        statements,
        *(f"out{i}.set(lane, y{i});" for i, _ in outs),
        "}",
        *(f"out{i}.store(warp, op, {i}, mask);" for i, _ in outs),
    ]
    return Semantics("\n".join(lines), results, sources)


def declare_values(sources: Sequence[Type], part: int, *, flushes: bool = False) -> str:
    """Names the sources' values a, b, c and e. Of a packed one, that is its `part`th element."""
    values = [
        kind.read(f"x{i} >> {part % kind.parts * kind.bits}", flushes=flushes and kind.is_float)
        for i, kind in enumerate(sources)
    ]
    return " ".join(f"auto {name} = {value};" for name, value in zip("abce", values, strict=False))


def formula(result: Type, sources: Sequence[Type], expression: str, *, flushes: bool = False) -> Semantics:
    """An expression of the sources' values a, b, c and e. It is applied to each element of a packed type."""
    written = result.write(expression, flushes=flushes and result.is_float)
    parts = [
        f"{{ {declare_values(sources, part, flushes=flushes)} y0 |= {result.raw}({written}) << {part * result.bits}; }}"
        for part in range(result.parts)
    ]
    return each_lane([result], sources, "\n".join(parts))


def rounded(mode: str, semantics: Semantics) -> Semantics:
    """With the CPU's own arithmetic rounding in this mode."""
    return semantics if mode in ("", "rn") else semantics._replace(code=f"Rounding scope({mode});\n{semantics.code}")
