"""A value that follows a launch's constants, written as arithmetic in Python's syntax."""

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from strata_kernels.format.signature import Constants

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "cdiv": lambda total, step: -(-total // step),
    "next_power_of_2": lambda value: 1 << max(0, value - 1).bit_length(),
}
_NODES = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.IfExp, ast.Compare, ast.cmpop, ast.BoolOp),
    *(ast.boolop, ast.UnaryOp, ast.USub, ast.Not, ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
)
_ALLOWED = f"numbers, constants' names, + - * // %, comparisons, if and else, and {', '.join(_FUNCTIONS)}"


@dataclass(frozen=True)
class Formula:
    text: str
    names: frozenset[str]
    _code: CodeType = field(compare=False)

    @classmethod
    def parse(cls, text: str) -> "Formula":
        """Raises ValueError."""
        try:
            tree = ast.parse(text.strip(), mode="eval")
        except (SyntaxError, RecursionError) as error:
            raise ValueError(f"{text!r} is not a formula: {error}. It may use {_ALLOWED}.") from None
        for node in ast.walk(tree):
            calls_other = isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS
            is_other_value = isinstance(node, ast.Constant) and not isinstance(node.value, int)
            if calls_other or is_other_value or not isinstance(node, _NODES):
                raise ValueError(f"{text!r} may use only {_ALLOWED}.")
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        return cls(text, frozenset(names - _FUNCTIONS.keys()), compile(tree, "<formula>", "eval"))

    def value_for(self, constants: Constants) -> Any:
        """Raises ValueError."""
        given = {name: constants[name] for name in self.names}
        if other := next((name for name, value in given.items() if not isinstance(value, int | float)), None):
            raise ValueError(f"{other} is no number")
        try:
            return eval(self._code, {"__builtins__": {}, **_FUNCTIONS}, given)
        except (ArithmeticError, TypeError, AttributeError) as error:
            raise ValueError(f"{self.text!r} fails for {given}: {error}") from None
