"""bf16 and tf32 products on fp16 tensor cores.

fp16 has enough digits for both, and too small a range. So each row of the left operand and each column of the right is
scaled by a power of two before it is converted, and the scales are undone on the result. An element is rounded by at
most 2**-28 of the largest in its row or column, beyond the rounding of tf32 itself.
"""

import re
from collections import Counter

from strata_build.compiling.triton.lowering.ir import Module, Operation
from strata_build.compiling.triton.lowering.ir.building import Code, Operand, Value
from strata_build.compiling.triton.lowering.ir.loops import Carried, Loop
from strata_build.compiling.triton.lowering.model import Compiler, Lowering, Rewritten, Task
from strata_build.compiling.triton.lowering.products import Product, find_products, reordering_bound

# A row's largest element is scaled to between this power of two and four times as much.
_AT_THE_TOP, _WITH_HEADROOM = 13, 3
_FEW_TURNS = 4
_TF32_BOUND = 2.0**-9  # both operands are rounded to eleven digits
_CONVERSIONS = re.compile(r"arith\.(extf|truncf|sitofp|uitofp) (%\w+) : (tensor<[\dx]+x(?:f16|i8|i1)>) to")


def _is_scalable(product: Product, task: Task) -> bool:
    precision = re.search(r"inputPrecision = (\w+)", product.attributes)
    if product.kind == "bf16":
        return bool(precision) or task.ieee_by_default
    return product.kind == "fp32" and bool(precision and precision[1] == "tf32")


def _depth_axes(product: Product) -> tuple[int, int]:
    rank = len(product.values[0].shape)
    return rank - 1, rank - 2


def _peaks(code: Code, factor: Value, axis: int) -> Value:
    """NaN is passed over. A row with inf gives only inf and NaN, so its scale hardly matters."""
    return code.reduce("maxnumf", code.absolute(code.cast("extf", factor, "f32")), axis)


def _half_shifts(code: Code, peaks: Value, target: Operand) -> Value:
    """Half the exponent of each scale, which is even. A row of zeros gets the largest."""
    exponents = code.apply("shrui", code.bitcast(peaks, "i32"), 23)
    wanted = code.splat(target, peaks.shape) if isinstance(target, Value) else code.constant(target, exponents.type)
    shifts = code.apply("subi", code.apply("addi", wanted, 128), exponents)
    return code.apply("minsi", code.apply("shrsi", shifts, 1), 63)


def _power_of_two(code: Code, exponents: Value, times: int) -> Value:
    biased = code.apply("addi", code.apply("muli", exponents, times), 127)
    return code.bitcast(code.apply("shli", biased, 23), "f32")


def _to_fp16(code: Code, factor: Value, scales: Value, axis: int) -> Value:
    scaled = code.apply("mulf", code.cast("extf", factor, "f32"), code.spread(scales, factor.shape, axis))
    return code.cast("truncf", scaled, "f16")


def _unscaled(code: Code, part: Value, half_shifts: dict[int, Value]) -> Value:
    """The shifts are by the axis that their operand was reduced along, which is the one that they lack here too.

    One whole scale alone could overflow, and so could the two together. Half of both, twice, cannot.
    """
    halves = [code.spread(_power_of_two(code, each, -1), part.shape, axis) for axis, each in half_shifts.items()]
    if not halves:
        return part
    half = code.apply("mulf", *halves) if len(halves) == 2 else halves[0]
    return code.apply("mulf", code.apply("mulf", part, half), half)


def _already_in_range(code: Code, factor: Value, defined: dict[str, Operation]) -> Value | None:
    """As fp16, if it was converted from a type that fp16 holds."""
    source = defined.get(factor.name)
    if not (source and (found := _CONVERSIONS.search(source.line))):
        return None
    return code.cast(found[1], Value(found[2], found[3]), "f16")


def _scale_one_product(module: Module, product: Product, defined: dict[str, Operation]) -> None:
    code, (*factors, total) = Code(module), product.values
    narrow, half_shifts = [], {}
    for factor, axis in zip(factors, _depth_axes(product), strict=True):
        if not (converted := _already_in_range(code, factor, defined)):
            half_shifts[axis] = _half_shifts(code, _peaks(code, factor, axis), _AT_THE_TOP)
            converted = _to_fp16(code, factor, _power_of_two(code, half_shifts[axis], 2), axis)
        narrow.append(converted)
    part = code.dot(narrow[0], narrow[1], code.constant(0, total.type))
    code.name(code.apply("addf", total, _unscaled(code, part, half_shifts)), product.result)
    product.operation.replace_with(code)


def _only_accumulates(operation: Operation, products: list[Product]) -> bool:
    """Whether a loop does nothing with its products but add them up, and can be run again."""
    if not Loop.is_plain(operation) or operation.has_effects or len(find_products(operation)) != len(products):
        return False
    uses = Counter(name for each in operation.walk() for name in each.operands)
    sums = {(each.inside, each.next) for each in Loop(operation).carried if uses[each.inside] == uses[each.next] == 1}
    return all((product.operands[2], product.result) in sums for product in products)


def _is_short(loop: Loop, defined: dict[str, Operation]) -> bool:
    """So short that one more turn would cost more than finding the peaks in each."""
    lines = (defined[each.name].line if each.name in defined else "" for each in (loop.start, loop.end, loop.step))
    known = [int(number) for line in lines for number in re.findall(r"arith\.constant (-?\d+) ", line)]
    return len(known) == 3 and len(range(*known)) <= _FEW_TURNS


def _probe(module: Module, code: Code, model: Operation, end: Value) -> list[Value]:
    """Runs the loop up to `end` with no products, for the peaks of each one's two operands."""
    loop, peaks = Loop(module.copy(model)), []
    for product in find_products(loop.operation):
        inside = Code(module)
        for factor, axis in zip(product.values, _depth_axes(product), strict=False):
            found = _peaks(inside, factor, axis)
            so_far, first = code.new(found.type), code.constant(0, found.type)
            following = inside.apply("maxnumf", so_far, found)
            peaks.append(code.new(found.type))
            loop.carried.append(Carried(so_far.name, first.name, following.name, peaks[-1].name, found.type))
        inside.name(product.values[2], product.result)
        product.operation.replace_with(inside)
    loop.end = end
    loop.write()
    code.add(loop.operation)
    return peaks


def _sum_scaled(module: Module, code: Code, model: Operation, half_shifts: list[Value]) -> tuple[list[Value], Value]:
    """The loop's results with these scales, and whether all of its sums were finite."""
    loop, afterwards = Loop(module.copy(model)), Code(module)
    results, finite = [Value(each.result, each.type) for each in loop.carried], code.constant(1, "i1")
    for number, product in enumerate(find_products(loop.operation)):
        inside, (*factors, total) = Code(module), product.values
        shifts = dict(zip(_depth_axes(product), half_shifts[2 * number :], strict=False))
        left, right = (
            _to_fp16(inside, factor, _power_of_two(code, shifts[axis], 2), axis)
            for factor, axis in zip(factors, shifts, strict=True)
        )
        inside.name(inside.dot(left, right, total), product.result)
        product.operation.replace_with(inside)

        index = [each.inside for each in loop.carried].index(total.name)
        first, part = Value(loop.carried[index].first, total.type), results[index]
        loop.carried[index] = loop.carried[index]._replace(first=code.constant(0, total.type).name)
        results[index] = afterwards.apply("addf", first, _unscaled(afterwards, part, shifts))
        while part.shape:  # scaled sums are far too small for this one to overflow
            part = afterwards.reduce("addf", part, len(part.shape) - 1)
        finite = afterwards.apply("andi", finite, afterwards.compare("olt", afterwards.absolute(part), float("inf")))
    loop.write()
    code.add(loop.operation, afterwards)
    return results, finite


def _scale_whole_loop(module: Module, operation: Operation) -> None:
    """Finding peaks costs as much as the product, so the scales are taken from the first turn alone, with headroom.

    A later element that outgrows them becomes inf, which shows in the sum. Only then are the true peaks found, and the
    loop is run again.
    """
    loop, code = Loop(operation), Code(module)
    first_end = code.apply("minsi", code.apply("addi", loop.start, 1), loop.end)
    end, types = code.new(first_end.type), ", ".join(each.type for each in loop.carried)
    code.add(
        f"{', '.join(operation.results)} = scf.while ({end.name} = {first_end.name}) : ({end.type}) -> ({types}) {{"
    )
    saw_all = code.compare("eq", end, loop.end)
    target = code.select(saw_all, code.constant(_AT_THE_TOP, "i32"), _WITH_HEADROOM)
    half_shifts = [_half_shifts(code, peaks, target) for peaks in _probe(module, code, operation, end)]
    results, finite = _sum_scaled(module, code, operation, half_shifts)
    again = code.apply("xori", code.apply("ori", finite, saw_all), 1)
    code.give(results, f"scf.condition({again.name})")
    code.add("} do {", f"^bb0({', '.join(f'{module.new_value()}: {each.type}' for each in loop.carried)}):")
    code.give([loop.end])
    operation.replace_with(code, "}")


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    module, task = Module(ir), compiler.task
    products = [product for product in find_products(module) if _is_scalable(product, task)]
    if task.exact or not products:
        return None
    bound = reordering_bound(module) + _TF32_BOUND * any(product.kind == "fp32" for product in products)
    defined = module.definitions()
    for parent in dict.fromkeys(product.operation.parent for product in products):
        inside = [product for product in products if product.operation.parent is parent]
        if parent and _only_accumulates(parent, inside) and not _is_short(Loop(parent), defined):
            _scale_whole_loop(module, parent)
        else:
            for product in inside:
                _scale_one_product(module, product, defined)
    return Rewritten(str(module), bound)


SCALED_PRODUCTS = Lowering(
    name="scaled-products",
    effect=(
        "bf16 and tf32 products are scaled into fp16's range. Each element is rounded by at most 2^-28 of the largest "
        "in its row or column, and tf32 to eleven binary digits."
    ),
    stage="ttir",
    concerns=r"tt\.dot",
    rewrite=_rewrite,
    has=frozenset({"mma", "ldmatrix"}),
    lacks=frozenset({"bf16"}),
)
