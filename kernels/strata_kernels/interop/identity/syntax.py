"""Reads a function's source. The text that it gives is hashed into wheels, so it must never change."""

import ast
import functools
from typing import Any

Attributes = dict[str, "Attributes"]  # the attribute chains read from one name
_UNHASHED_FIELDS = frozenset({"ctx", "type_comment", "kind", "decorator_list"})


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

    @property
    def has_dot(self) -> bool:
        return not self.attributes.isdisjoint(("dot", "dot_scaled"))

    def _visit(self, node: Any) -> None:
        if (chain := self._chain(node)) is not None:
            self.whole.add(id(chain))

    def _chain(self, node: Any) -> Attributes | None:
        kind = type(node)
        if kind is ast.Name:
            self._parts.append(f"${node.id}")
            if type(node.ctx) is ast.Load:
                return self.read.setdefault(node.id, {})
            self.assigned.add(node.id)
        elif kind is ast.Attribute:
            self._parts.append(f".{node.attr}")
            self.attributes.add(node.attr)
            parent = self._chain(node.value)
            return None if parent is None else parent.setdefault(node.attr, {})
        elif kind is ast.Constant:
            self._parts.append(ascii(node.value))
        elif isinstance(node, ast.AST):
            if isinstance(node, ast.arg):
                self.arguments.add(node.arg)
            self._visit_fields(node)
        elif kind is list:
            self._parts.append("[")
            for item in node:
                self._visit(item)
            self._parts.append("]")
        else:
            self._parts.append(ascii(node))
        return None

    def _visit_fields(self, node: ast.AST) -> None:
        self.kinds.add(type(node).__name__)
        self._parts.append(f"{type(node).__name__}(")
        for field in node._fields:
            value = getattr(node, field, None)
            if type(value) is list:
                value = [item for item in value if not _is_inert(node, item)]
            # Leaving out what is empty hides the fields that later Pythons added.
            if value is not None and value != [] and field not in _UNHASHED_FIELDS:
                self._parts.append(f"{field}=")
                self._visit(value)
        self._parts.append(")")


read_syntax = functools.lru_cache(maxsize=512)(Syntax)  # kernels share helpers, and are identified more than once


def _is_inert(parent: ast.AST, node: Any) -> bool:
    """A docstring, or an empty piece that only some Pythons put in an f-string."""
    if type(node) is ast.Expr:
        return type(node.value) is ast.Constant
    return type(parent) is ast.JoinedStr and type(node) is ast.Constant and node.value == ""
