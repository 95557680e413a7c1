"""Reads a function's source. The text that it gives is hashed into wheels, so it must never change."""

import ast
import functools
from typing import Any

Attributes = dict[str, "Attributes"]  # the attribute chains read from one name
_UNHASHED_FIELDS = frozenset({"ctx", "type_comment", "kind", "decorator_list"})
_MAY_HOLD_INERT = frozenset({"body", "orelse", "finalbody", "values"})
_SETS = ("assigned", "arguments", "attributes", "kinds", "parameters", "defaults_read")


class Syntax:
    """One pass over a function: its canonical text, and the names that it reads and assigns."""

    def __init__(self, source: str) -> None:
        self.read: Attributes = {}
        self.assigned: set[str] = set()
        self.arguments: set[str] = set()  # of inner functions and lambdas too
        self.attributes: set[str] = set()
        self.kinds: set[str] = set()  # of its nodes
        self.whole: set[int] = set()  # ids of the chains in `read` whose own value is used, and not only an attribute
        self._parts: list[str] = []
        function: Any = ast.parse(source).body[0]
        self._visit(function)
        self.parameters = {argument.arg for argument in function.args.args}
        defaults = filter(None, [*function.args.defaults, *function.args.kw_defaults])
        self.defaults_read = {node.id for value in defaults for node in ast.walk(value) if type(node) is ast.Name}
        self.text = " ".join(self._parts)

    def as_json(self) -> list[Any]:
        def flagged(chain: Attributes) -> list[Any]:
            return [id(chain) in self.whole, {name: flagged(rest) for name, rest in chain.items()}]

        return [self.text, flagged(self.read), [sorted(getattr(self, name)) for name in _SETS]]

    @classmethod
    def from_json(cls, row: list[Any]) -> "Syntax":
        def chain_of(is_whole: bool, rest: dict[str, Any]) -> Attributes:
            chain = {name: chain_of(*each) for name, each in rest.items()}
            if is_whole:
                syntax.whole.add(id(chain))
            return chain

        syntax = cls.__new__(cls)
        syntax.text, read, sets = row
        syntax.whole = set()
        syntax.read = chain_of(*read)
        vars(syntax).update(zip(_SETS, map(set, sets), strict=True))
        return syntax

    @property
    def has_dot(self) -> bool:
        return not self.attributes.isdisjoint(("dot", "dot_scaled"))

    def _visit(self, node: Any, is_whole: bool = True) -> Attributes | None:
        """Gives the chain that a name or attribute ends. Every first launch runs this, so it is one function."""
        kind = type(node)
        add = self._parts.append
        chain = None
        if kind is ast.Name:
            add("$" + node.id)
            if type(node.ctx) is ast.Load:
                chain = self.read.setdefault(node.id, {})
            else:
                self.assigned.add(node.id)
        elif kind is ast.Attribute:
            add("." + node.attr)
            self.attributes.add(node.attr)
            if (parent := self._visit(node.value, False)) is not None:
                chain = parent.setdefault(node.attr, {})
        elif kind is ast.Constant:
            add(ascii(node.value))
        elif kind is list:
            add("[")
            for item in node:
                self._visit(item)
            add("]")
        elif layout := _layout(kind):  # type: ignore[arg-type]
            if kind is ast.arg:
                self.arguments.add(node.arg)
            name, opening, fields = layout
            self.kinds.add(name)
            add(opening)
            for field, label in fields:
                value = getattr(node, field, None)
                if field in _MAY_HOLD_INERT and type(value) is list:
                    value = [item for item in value if not _is_inert(node, item)]
                # Leaving out what is empty hides the fields that later Pythons added.
                if value is not None and value != []:
                    add(label)
                    self._visit(value)
            add(")")
        else:
            add(ascii(node))
        if is_whole and chain is not None:
            self.whole.add(id(chain))
        return chain


@functools.cache
def _layout(kind: type) -> tuple[str, str, list[tuple[str, str]]] | None:
    """For a kind of node: its name, the text that opens it, and each hashed field with its label."""
    if not issubclass(kind, ast.AST):
        return None
    fields = [(field, f"{field}=") for field in kind._fields if field not in _UNHASHED_FIELDS]
    return kind.__name__, f"{kind.__name__}(", fields


read_syntax = functools.lru_cache(maxsize=512)(Syntax)  # kernels share helpers, and are identified more than once


def _is_inert(parent: ast.AST, node: Any) -> bool:
    """A docstring, or an empty piece that only some Pythons put in an f-string."""
    if type(node) is ast.Expr:
        return type(node.value) is ast.Constant
    return type(parent) is ast.JoinedStr and type(node) is ast.Constant and node.value == ""
