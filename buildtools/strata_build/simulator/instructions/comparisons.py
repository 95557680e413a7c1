"""Comparisons, into predicates or registers."""

from strata_build.simulator.instructions.model import (
    Modifiers,
    Rows,
    Semantics,
    declare_values,
    each_lane,
    formula,
    require,
)
from strata_build.simulator.instructions.types import BITS, FLOATS, INTEGERS, PRED, TYPES, Type

ROWS = Rows()
_ORDERED = {"eq": "a == b", "ne": "(a < b) | (a > b)", "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b"}
_UNSIGNED = {"lo": "a < b", "ls": "a <= b", "hi": "a > b", "hs": "a >= b"}
_NAN = "(a != a) | (b != b)"
_UNORDERED = {f"{name}u": f"({test}) | {_NAN}" for name, test in _ORDERED.items()} | {"nan": _NAN, "num": f"!({_NAN})"}
_JOINS = {"and": "&", "or": "|", "xor": "^"}
_COMPARED = (*BITS, *INTEGERS, *FLOATS)


def _test(m: Modifiers, kind: Type) -> tuple[str, str, list[Type]]:
    """The comparison, what joins it with a further predicate, and the sources."""
    tests = _ORDERED | (_UNORDERED if kind.is_float else {} if kind.is_signed else _UNSIGNED)
    test = f"bool({tests[m.need(*tests)]})"
    if join := m.take(*_JOINS):
        return test, f" {_JOINS[join]} c", [kind, kind, PRED]
    return test, "", [kind, kind]


@ROWS.of("setp")
def _set_predicate(m: Modifiers) -> Semantics:
    """A second result is the opposite of the first, or for a packed type, that of the upper halves."""
    kind = m.type(*_COMPARED)
    test, join, sources = _test(m, kind)
    flushes = m.has("ftz")
    count = m.widths[0]
    require(kind.parts <= count <= 2)
    statements = []
    for number in range(count):
        value = f"!{test}" if number and kind.parts == 1 else test
        values = declare_values(sources, number, flushes=flushes)
        statements.append(f"{{ {values} y{number} = {PRED.write(value + join)}; }}")
    return each_lane([PRED] * count, sources, "\n".join(statements))


@ROWS.of("set")
def _set_register(m: Modifiers) -> Semantics:
    result = m.type(*INTEGERS, *FLOATS)
    kind = m.type(*_COMPARED)
    if kind.parts > result.parts:
        result = TYPES["u16x2"]
    test, join, sources = _test(m, kind)
    return formula(result, sources, f"({test}{join}) ? {1 if result.is_float else -1} : 0", flushes=m.has("ftz"))
