"""fp8 conversions and products, with the results that an sm89 card gives.

An fp8 value is a byte to every other operation, so loads and stores need nothing. A conversion rounds to nearest even
and saturates, and both types widen to fp16 exactly.
"""

import re
from typing import NamedTuple

from strata_kernels.lowering.dots.products import find_products, reordering_bound
from strata_kernels.lowering.ir.building import Code, Value
from strata_kernels.lowering.ir.module import Module, element_of
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten, UnknownFormError


class _Format(NamedTuple):
    mantissa: int
    bias: int
    largest: float


_FORMATS = {"f8E4M3FN": _Format(3, 7, 448.0), "f8E5M2": _Format(2, 15, 57344.0)}
_CONVERSION = re.compile(r" (%\w+)(?:, rounding = (\w+))? : (.+) -> (.+)")
_NAN = 0x7F
# With its fields moved into a wider type's, an e4m3 code is its value over a power of two, subnormals included.
# Adding 1 carries only out of a NaN, which so gets fp16's top exponent bit. The factor, 256, brings the sign.
_FOUR_TO_FP16 = (
    "{ .reg .b32 sizes, carries, signs, pair, factors; and.b32 sizes, $2, 0x7F7F7F7F; "
    "add.u32 carries, sizes, 0x01010101; and.b32 carries, carries, 0x80808080; or.b32 sizes, sizes, carries; "
    "and.b32 signs, $2, 0x80808080; or.b32 signs, signs, 0x5C5C5C5C; "
    "prmt.b32 pair, sizes, 0, 0x4140; shl.b32 pair, pair, 7; prmt.b32 factors, signs, 0, 0x1404; "
    "mul.rn.f16x2 $0, pair, factors; "
    "prmt.b32 pair, sizes, 0, 0x4342; shl.b32 pair, pair, 7; prmt.b32 factors, signs, 0, 0x3424; "
    "mul.rn.f16x2 $1, pair, factors; }"
)


def widen(code: Code, value: Value, element: str) -> Value:
    """To fp16, bf16, fp32 or fp64."""
    byte = code.bitcast(value, "i8")
    if value.element == "f8E5M2":
        wide = code.bitcast(code.apply("shli", code.cast("extui", byte, "i16"), 8), "f16")
    elif element == "f16" and value.shape:
        wide = code.assembly(_FOUR_TO_FP16, [byte], "f16", pack=4)
    else:  # most of Pascal is very slow at fp16
        signed = code.cast("extsi", byte, "i32")
        fields = code.apply("andi", code.apply("shli", signed, 20), _NAN << 20 | -1 << 31)
        wide = code.apply("mulf", code.bitcast(fields, "f32"), 2.0 ** (127 - _FORMATS[value.element].bias))
        wide = code.select(code.compare("ne", code.apply("andi", signed, _NAN), _NAN), wide, float("nan"))
    if element == "f16":
        return code.cast("truncf", wide, element)
    if element != "bf16":
        return code.cast("extf", wide, element)
    top = code.apply("shrui", code.bitcast(code.cast("extf", wide, "f32"), "i32"), 16)
    return code.bitcast(code.cast("trunci", top, "i16"), "bf16")


def _narrow(code: Code, value: Value, element: str) -> Value:
    """From fp32."""
    mantissa, bias, largest = _FORMATS[element]
    dropped = 23 - mantissa
    size = code.apply("minnumf", code.absolute(value), largest)
    # Adding a power of two whose last place is the wanted step has the hardware round to that step.
    exponent = code.apply("maxsi", code.apply("andi", code.bitcast(size, "i32"), 0xFF << 23), 128 - bias << 23)
    addend = code.bitcast(code.apply("addi", exponent, dropped << 23), "f32")
    rounded = code.apply("subf", code.apply("addf", size, addend), addend)
    fields = code.apply("shrui", code.bitcast(code.apply("mulf", rounded, 2.0 ** (bias - 127)), "i32"), dropped)
    sign = code.apply("andi", code.apply("shrui", code.bitcast(value, "i32"), 24), 0x80)
    byte = code.select(code.compare("ord", value, value), code.apply("ori", fields, sign), _NAN)
    return code.bitcast(code.cast("trunci", byte, "i8"), element)


def _convert(code: Code, value: Value, element: str) -> Value:
    if element not in _FORMATS:
        return widen(code, value, element)
    if value.element == "f64":
        raise UnknownFormError("converts fp64 to fp8, which Triton has for no arch. Convert it to fp32 first")
    single = widen(code, value, "f32") if value.element in _FORMATS else code.cast("extf", value, "f32")
    return _narrow(code, single, element)


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    module = Module(ir)
    changed = False
    for operation in module.walk():
        if operation.name != "tt.fp_to_fp":
            continue
        if not (found := _CONVERSION.fullmatch(operation.rest)):
            raise UnknownFormError(f"has a conversion of an unknown form, `{operation.line[:200]}`")
        value = Value(found[1], found[3])
        element = element_of(found[4])
        # Rounding toward zero is the same code on every arch.
        if found[2] != "rtz" and _FORMATS.keys() & {value.element, element}:
            changed = True
            code = Code(module)
            code.replace(operation, _convert(code, value, element))

    products = [product for product in find_products(module) if product.kind == "fp8"]
    for product in products:
        code = Code(module)
        *factors, total = product.values
        element = total.element if compiler.task.exact or "mma" not in compiler.task.features else "f16"
        left, right = (widen(code, factor, element) for factor in factors)
        code.replace(product.operation, code.dot(left, right, total))
    return Rewritten(str(module), reordering_bound(module) if products else 0.0) if changed or products else None


FP8 = Lowering(
    name="fp8",
    effect="fp8 is converted in software, just as sm89 converts it. The operands of its products are widened exactly.",
    stage="ttir",
    concerns="f8E",
    rewrite=_rewrite,
    lacks=frozenset({"fp8"}),
)
