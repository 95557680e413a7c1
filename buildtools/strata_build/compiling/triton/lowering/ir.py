"""Triton's IR as a tree that can be edited, read from the text that it prints.

Its Python bindings cannot change a module, and differ between releases. The text is regular: one operation a line, with
its regions indented below it. Triton parses and verifies what we write, so a slip here fails a build, and is not run.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

# A tensor's layout may nest: tensor<16x16xf16, #ttg.dot_op<{opIdx = 0, parent = #blocked}>>.
TENSOR = r"tensor<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
_STRING, _NAME = r'"(?:[^"\\]|\\.)*"', r"%[\w$.-]+"
_VALUE = re.compile(rf"{_STRING}|({_NAME})(#\d+)?")
_START = re.compile(rf' *(?:((?:{_NAME}(?::\d+)?(?:, )?)+) = )?"?([\w.]*)')
_ARGUMENT = re.compile(rf"{_STRING}|({_NAME})(?= = |: )")
_SHAPE = re.compile(r"tensor<((?:\d+x)+)(\w+|!tt\.ptr<\w+>)[,>]")


@dataclass(eq=False)
class Operation:
    """One line. A region's label and the line between two regions are operations with no name."""

    line: str
    body: list["Operation"] = field(default_factory=list)
    end: str = ""  # the line that closes its regions
    parent: "Operation | None" = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self._start[2]

    @property
    def results(self) -> list[str]:
        listed = re.findall(rf"({_NAME})(?::(\d+))?", self._start[1] or "")
        return [f"{name}#{index}" if count else name for name, count in listed for index in range(int(count or 1))]

    @property
    def arguments(self) -> list[str]:
        """The values that it names for its region, such as a loop's counter and what the loop carries."""
        return list(filter(None, _ARGUMENT.findall(self.rest)))

    @property
    def operands(self) -> list[str]:
        own = self.arguments
        return [name + index for name, index in _VALUE.findall(self.rest) if name and name not in own]

    @property
    def rest(self) -> str:
        """What follows its name."""
        return self.line[self._start.end() :]

    @property
    def _start(self) -> re.Match[str]:
        found = _START.match(self.line)
        assert found
        return found

    def walk(self) -> Iterator["Operation"]:
        """All that is inside it. The list is made first, so the caller may edit as it goes."""
        for operation in list(self.body):
            yield operation
            yield from operation.walk()

    def use(self, replacements: Mapping[str, str]) -> None:
        """Swaps its own operands."""
        rest = _VALUE.sub(lambda found: replacements.get(found[0], found[0]), self.rest)
        self.line = self.line[: self._start.end()] + rest

    def insert_before(self, *lines: "str | Operation") -> None:
        self._splice(0, 0, lines)

    def insert_after(self, *lines: "str | Operation") -> None:
        self._splice(1, 1, lines)

    def replace_with(self, *lines: "str | Operation") -> None:
        self._splice(0, 1, lines)

    def _splice(self, start: int, stop: int, lines: tuple["str | Operation", ...]) -> None:
        assert self.parent
        index, new = (
            self.parent.body.index(self),
            [Operation(each) if isinstance(each, str) else each for each in lines],
        )
        for operation in new:
            operation.parent = self.parent
        self.parent.body[index + start : index + stop] = new

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.line, *map(str, self.body), self.end]))


class Module(Operation):
    """Every value gets a name of its own: Triton uses the same ones in regions that are side by side."""

    def __init__(self, text: str) -> None:
        super().__init__("")
        self._numbers = itertools.count()
        inside: Operation = self
        for line in filter(None, map(str.strip, text.splitlines())):
            opens, closes = line.endswith("{"), line.startswith("}")
            if closes and not opens:
                inside.end, inside = line, inside.parent or self
                continue
            inside.body.append(Operation(line, parent=inside))
            if opens and not closes:
                inside = inside.body[-1]
        self._rename(self, ChainMap())

    def new_value(self) -> str:
        return f"%v{next(self._numbers)}"

    def definitions(self) -> dict[str, Operation]:
        return {result: operation for operation in self.walk() for result in operation.results}

    def _rename(self, owner: Operation, outer: ChainMap[str, str]) -> None:
        def renamed(line: str, names: Mapping[str, str]) -> str:
            return _VALUE.sub(lambda found: names[found[1]] + (found[2] or "") if found[1] else found[0], line)

        for _, grouped in itertools.groupby(owner.body, lambda each: each.line.startswith("}")):
            region = list(grouped)
            # A branch may use a value that a later block defines.
            defined = [name for each in region for name in (each.results if each.name else each.arguments)]
            scope = outer.new_child({name.partition("#")[0]: self.new_value() for name in defined})
            for operation in region:
                inner = scope.new_child({name: self.new_value() for name in operation.arguments if operation.name})
                operation.line = renamed(operation.line[: operation._start.end()], scope) + renamed(
                    operation.rest, inner
                )
                self._rename(operation, inner)


def element_of(kind: str) -> str:
    """Of a tensor's type, or a scalar's."""
    return found[2] if (found := _SHAPE.match(kind)) else kind


def shape_of(kind: str) -> list[int]:
    return list(map(int, found[1].split("x")[:-1])) if (found := _SHAPE.match(kind)) else []


def tensor_type(shape: list[int], element: str) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>" if shape else element
