"""The bits of PTX's numbers, and of the constant expressions that inline assembly may hold."""

import ast
import functools
import operator
import re
import struct
from collections.abc import Callable

from strata_build.simulator.errors import UnknownPtxError

_FLOAT_CODES = {"f32": "<f", "f64": "<d"}
_FLOAT = re.compile(r"(-?)(?:0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})|(\d*\.\d*(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+))")
_INTEGER = re.compile(r"\b(0[xXbB][\da-fA-F]+|\d+)U?\b")
_OPERATORS: dict[type, Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: lambda value, count: value << min(count, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
}


@functools.lru_cache(maxsize=4096)
def bits_of_literal(text: str, type_name: str) -> int:
    """A float takes the width of `type_name`, if that is f32 or f64."""
    if not (found := _FLOAT.fullmatch(text)):
        value = integer_in(text)
        if value and type_name in _FLOAT_CODES:
            raise UnknownPtxError(f"the integer {text} where a float belongs")
        return value % 2**64
    sign, single, double, decimal = found.groups()
    own = "f32" if single else "f64"
    wanted = type_name if type_name in _FLOAT_CODES else own
    if not decimal and not sign and wanted == own:
        return int(single or double, 16)  # a NaN keeps its payload
    number = float(decimal) if decimal else struct.unpack(_FLOAT_CODES[own], bytes.fromhex(single or double)[::-1])[0]
    return int.from_bytes(struct.pack(_FLOAT_CODES[wanted], -number if sign else number), "little")


@functools.lru_cache(maxsize=4096)
def integer_in(text: str) -> int:
    in_python = _INTEGER.sub(lambda found: re.sub(r"^0(?=\d)", "0o", found[1]), text.strip())
    try:
        return _evaluate(ast.parse(in_python, mode="eval").body)
    except (SyntaxError, KeyError, ValueError):
        raise UnknownPtxError(f"the operand `{text.strip()}`") from None


def _evaluate(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            return value
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](_evaluate(operand))
        case ast.BinOp(left, sign, right):
            return _OPERATORS[type(sign)](_evaluate(left), _evaluate(right))
    raise ValueError
