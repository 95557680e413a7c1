"""Takes bf16 and fp8 out of the IR, for a back end that lacks them. Their values travel as integers of the same size.

Arithmetic on bf16 is done in fp32 and rounded to nearest even, which gives the same bits as a card that has it.
Only a multiply-add can differ, where its addend is too small for fp32 to keep and would have broken a tie.
"""

import re
import struct

from strata_kernels.lowering.ir.building import Code, Value
from strata_kernels.lowering.ir.module import TENSOR, Module, Operation, element_of
from strata_kernels.lowering.model import UnknownFormError

_NARROW = re.compile(r'"(?:[^"\\]|\\.)*"|(?<![a-wyzA-Z_@])(bf16|f8E\w+)')
_MOVES_BITS = re.compile(
    r"|arith\.(bitcast|select)|(scf|cf)\.\w+|tt\.(addptr|atomic_cas|bitcast|broadcast|elementwise_inline_asm|expand_dims"
    r"|func|int_to_ptr|join|load|ptr_to_int|reduce|reduce\.return|reshape|return|scan|scan\.return|splat|split|store|trans)"
)
_ARITHMETIC = re.compile(
    r"arith\.((add|sub|mul|div|neg|maxnum|minnum|maximum|minimum|cmp)f|fpto[su]i)|math\.(absf|fma)"
)
_ROUNDS_ONCE = "f32", "i1", "i8", "i16"  # fp32 holds these whole
_CONSTANT = re.compile(r" (?:dense<)?(0x[\dA-F]+|[-+.\deE]+)>? : ")
_NAN = 0x7FFF


def without_narrow_floats(module: Module) -> None:
    for operation in module.walk():
        if _narrow_types(operation.line) and not _MOVES_BITS.fullmatch(operation.name):
            _replace(Code(module), operation)
    for operation in module.walk():
        operation.line = _as_integers(operation.line)
        operation.end = _as_integers(operation.end)


def _narrow_types(text: str) -> set[str]:
    return set(filter(None, _NARROW.findall(text)))


def _as_integers(text: str) -> str:
    return _NARROW.sub(lambda found: {"": found[0], "bf16": "i16"}.get(found[1] or "", "i8"), text)


def _replace(code: Code, operation: Operation) -> None:
    kinds = re.findall(rf"{TENSOR}|(?<= )(?:b?f|i)\d\w*", " " + operation.rest.rpartition(" : ")[2])
    name = operation.name
    if name == "arith.constant" and (found := _CONSTANT.match(operation.rest)):
        code.replace(operation, code.constant(_bits_of(found[1], element_of(kinds[0])), _as_integers(kinds[0])))
        return
    if _narrow_types(operation.line) != {"bf16"}:
        raise _unknown(operation)
    values = [Value(each, _as_integers(kinds[0])) for each in operation.operands]
    if name == "arith.extf":
        result = code.cast("extf", _widened(code, values[0]), element_of(kinds[1]))
    elif name in ("arith.truncf", "arith.sitofp", "arith.uitofp") and element_of(kinds[0]) in _ROUNDS_ONCE:
        result = _rounded(code, code.cast(name.removeprefix("arith."), values[0], "f32"))
    elif name == "arith.sitofp" and element_of(kinds[0]) == "i32":
        result = _rounded(code, code.cast("sitofp", _within_fp32(code, values[0]), "f32"))
    elif _ARITHMETIC.fullmatch(name):
        result = _computed_in_fp32(code, operation, values, kinds[-1])
    else:
        raise _unknown(operation)
    code.replace(operation, result)


def _computed_in_fp32(code: Code, operation: Operation, values: list[Value], result_type: str) -> Value:
    wide = {each.name: _widened(code, each).name for each in values}
    text = operation.name + re.sub(r"%\w+", lambda found: wide[found[0]], operation.rest).replace("bf16", "f32")
    if operation.name == "arith.cmpf":
        return code.emit(text, values[0].type_of("i1"))
    result = code.emit(text, result_type.replace("bf16", "f32"))
    return _rounded(code, result) if result.element == "f32" else result


def _within_fp32(code: Code, number: Value) -> Value:
    """One bit stands for the last eight of a large integer, so that it is still rounded only once."""
    is_large = code.compare("ugt", code.apply("addi", number, 2**24), 2**25)
    marked = code.apply("ori", number, code.apply("addi", code.apply("andi", number, 0xFF), 0xFF))
    return code.select(is_large, code.apply("andi", marked, -0x100), number)


def _bits_of(literal: str, element: str) -> int:
    """As a signed integer. A constant is printed with a few digits, so it is the nearest bf16 to those."""
    if element != "bf16":
        if literal.startswith(("0x", "-")) or float(literal):
            raise UnknownFormError(f"has the constant {literal} in {element}")
        return 0
    if literal.startswith("0x"):
        return int(struct.unpack(">h", int(literal, 16).to_bytes(2))[0])
    return int(struct.unpack(">i", struct.pack(">f", float(literal)))[0] + 0x8000) >> 16


def _widened(code: Code, bits: Value) -> Value:
    return code.bitcast(code.apply("shli", code.cast("extui", bits, "i32"), 16), "f32")


def _rounded(code: Code, value: Value) -> Value:
    bits = code.bitcast(value, "i32")
    is_odd = code.apply("andi", code.apply("shrui", bits, 16), 1)
    top = code.apply("shrui", code.apply("addi", code.apply("addi", bits, is_odd), 0x7FFF), 16)
    return code.cast("trunci", code.select(code.compare("ord", value, value), top, _NAN), "i16")


def _unknown(operation: Operation) -> UnknownFormError:
    kinds = " and ".join(sorted(_narrow_types(operation.line)))
    return UnknownFormError(f"uses {operation.name} on {kinds}, which Triton 3.2's back end lacks on Volta")
