"""`tl.dot_scaled` as a plain product, whose operands are decoded and scaled first.

Triton does the same for a card with no such instruction, but too late for the other lowerings to see the product.
"""

import re
from collections.abc import Callable

from strata_kernels.lowering.dots.fp8 import widen
from strata_kernels.lowering.dots.products import Product, find_products, reordering_bound
from strata_kernels.lowering.ir.building import Code, Value
from strata_kernels.lowering.ir.module import Module
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten, UnknownFormError

_FORM = re.compile(r" %\w+( scale %\w+)?, %\w+( scale %\w+)?, %\w+ lhs = (\w+) rhs = (\w+) ")
_FP8 = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}
_SMALLEST_SCALE = 0x00400000  # 2**-127, which a byte of 0 means, is subnormal in fp32
_NEEDS_FP8 = re.compile("e4m3|e5m2|f8E|fp16")  # Triton widens fp4 to fp16 by way of fp8
_PACKED_ACROSS = "_k_pack = false"


def _repeat(code: Code, value: Value, axis: int, times: int) -> tuple[Value, list[int]]:
    """Each element several times, along a new axis after `axis`, and the shape in which the two are one again."""
    merged = [size * times if index == axis else size for index, size in enumerate(value.shape)]
    return code.spread(value, [*value.shape[: axis + 1], times, *value.shape[axis + 1 :]], axis + 1), merged


def _decode(code: Code, value: Value, kind: str, packed_axis: int) -> Value:
    """To fp32."""
    if kind in _FP8:
        return widen(code, code.bitcast(value, _FP8[kind]), "f32")
    if kind in ("bf16", "fp16"):
        return code.cast("extf", value, "f32")
    if kind != "e2m1":
        raise UnknownFormError(f"has a scaled product of {kind}")
    pairs, shape = _repeat(code, code.cast("extui", value, "i32"), packed_axis, 2)
    codes = code.apply("shrui", pairs, code.apply("muli", code.indices(pairs.shape, packed_axis + 1), 4))
    size = code.apply("shli", code.apply("andi", codes, 7), 22)
    fields = code.apply("ori", size, code.apply("shli", code.apply("andi", codes, 8), 28))
    return code.reshape(code.apply("mulf", code.bitcast(fields, "f32"), 2.0**126), shape)


def _decode_scales(code: Code, scales: Value, keeps_nan: bool) -> Value:
    if scales.element != "i8":
        return widen(code, scales, "f32")
    exponents = code.cast("extui", scales, "i32")
    powers = code.bitcast(code.apply("maxui", code.apply("shli", exponents, 23), _SMALLEST_SCALE), "f32")
    return code.select(code.compare("ne", exponents, 255), powers, float("nan")) if keeps_nan else powers


def _as_plain_product(module: Module, product: Product) -> None:
    line = product.operation.rest
    code = Code(module)
    values = iter(product.values)
    if not (form := _FORM.match(line)):
        raise UnknownFormError(f"has a product of an unknown form, `{product.operation.line[:200]}`")
    element = "f16" if "fp16" in form.groups() else "bf16"
    last = len(product.values[0].shape) - 1
    factors = []
    for side, has_scales, kind, depth in ("lhs", form[1], form[3], last), ("rhs", form[2], form[4], last - 1):
        across = 2 * last - 1 - depth
        factor = _decode(code, next(values), kind, across if side + _PACKED_ACROSS in line else depth)
        if has_scales:
            scales = _decode_scales(code, next(values), keeps_nan="fastMath = true" not in line)
            if side == "rhs":  # its scales have a row for each of its columns
                scales = code.transpose(scales)
            scales, shape = _repeat(code, scales, depth, factor.shape[depth] // scales.shape[depth])
            factor = code.apply("mulf", factor, code.reshape(scales, shape))
        factors.append(code.cast("truncf", factor, element))
    code.replace(product.operation, code.dot(factors[0], factors[1], next(values), ", inputPrecision = tf32"))


def _decode_products(ir: str, is_wanted: Callable[[str], object]) -> Rewritten | None:
    """`is_wanted` takes a scaled product's line."""
    module = Module(ir)
    products = [each for each in find_products(module) if each.kind == "dot_scaled" and is_wanted(each.operation.line)]
    bound = reordering_bound(module)
    for product in products:
        _as_plain_product(module, product)
    return Rewritten(str(module), bound) if products else None


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    is_ampere = "bf16" in compiler.task.features
    return _decode_products(ir, lambda line: not is_ampere or _NEEDS_FP8.search(line))


MICROSCALED_PRODUCTS = Lowering(
    name="microscaled-products",
    effect="The operands of tl.dot_scaled are decoded and scaled into bf16 or fp16, just as they are for sm89.",
    stage="ttir",
    concerns=r"tt\.dot_scaled",
    rewrite=_rewrite,
    lacks=frozenset({"fp8"}),
)
UNPACKED_PRODUCTS = Lowering(
    name="unpacked-products",
    effect="fp4 operands that are not packed along K are decoded first, which avoids a Triton bug.",
    stage="ttir",
    concerns=_PACKED_ACROSS,
    rewrite=lambda ir, compiler: _decode_products(ir, lambda line: _PACKED_ACROSS in line),
)
