"""Which products are scaled, and in which way."""

import re

from strata_kernels.lowering.dots.products import Product, find_products, reordering_bound
from strata_kernels.lowering.dots.scaled.loops import only_accumulates, scale_loop
from strata_kernels.lowering.dots.scaled.tiles import scale_product
from strata_kernels.lowering.ir.loops import Loop
from strata_kernels.lowering.ir.module import Module, Operation
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten, Task

_FEW_TURNS = 4
_TF32_BOUND = 2.0**-9  # both operands are rounded to eleven digits
_EXPONENTIAL = re.compile(r"math\.exp|__nv_(fast_)?exp|ex2\.approx")


def _is_scalable(product: Product, task: Task) -> bool:
    precision = re.search(r"inputPrecision = (\w+)", product.attributes)
    if product.kind == "bf16":
        return bool(precision) or task.ieee_by_default
    return product.kind == "fp32" and bool(precision and precision[1] == "tf32")


def _is_short(loop: Loop, defined: dict[str, Operation]) -> bool:
    """So short that one more turn would cost more than finding the peaks in each."""
    lines = (defined[each.name].line if each.name in defined else "" for each in (loop.start, loop.end, loop.step))
    known = [int(number) for line in lines for number in re.findall(r"arith\.constant (-?\d+) ", line)]
    return len(known) == 3 and len(range(*known)) <= _FEW_TURNS


def _suits_one_scale(operation: Operation, products: list[Product], defined: dict[str, Operation]) -> bool:
    """A decay or a gate changes by orders of magnitude from turn to turn, so the first turn's scales would fail."""
    if not only_accumulates(operation, products):
        return False
    return not _is_short(Loop(operation), defined) and not _EXPONENTIAL.search(str(operation))


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    module = Module(ir)
    task = compiler.task
    products = [product for product in find_products(module) if _is_scalable(product, task)]
    if task.exact or not products:
        return None
    bound = reordering_bound(module)
    if any(product.kind == "fp32" for product in products):
        bound += _TF32_BOUND
    defined = module.definitions()
    for parent in dict.fromkeys(product.operation.parent for product in products):
        inside = [product for product in products if product.operation.parent is parent]
        if parent and _suits_one_scale(parent, inside, defined):
            scale_loop(module, parent, task.threads)
        else:
            for product in inside:
                scale_product(module, product, task.threads)
    return Rewritten(str(module), bound)


SCALED_PRODUCTS = Lowering(
    name="scaled-products",
    effect=(
        "bf16 and tf32 products are scaled into fp16's range, and tf32 is rounded to eleven binary digits. Data of too "
        "wide a range for that takes a slower path, which loses nothing."
    ),
    stage="ttir",
    concerns=r"tt\.dot",
    rewrite=_rewrite,
    has=frozenset({"mma"}),
    lacks=frozenset({"bf16"}),
)
