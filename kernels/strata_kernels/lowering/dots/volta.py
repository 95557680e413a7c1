"""fp16 products on Volta's tensor cores, which only Triton 3.2's back end can use.

The project's own front end has settled what the kernel means, so the older back end gets its IR. That is sound only for
operations and types that mean the same to both releases, and those are listed here. For any other kernel the project's
own back end gives multiply-adds.
"""

import re

from strata_kernels.lowering.dots.products import Product, find_products, reordering_bound
from strata_kernels.lowering.ir.module import Module, Operation, element_of, shape_of, tensor_type
from strata_kernels.lowering.ir.narrow_floats import without_narrow_floats
from strata_kernels.lowering.model import Compiler, Lowering, Rewritten, UnknownFormError

_SAME_OPERATIONS = re.compile(
    r"|module|(arith|math|scf|cf)\.\w+|gpu\.barrier|llvm\.intr\.assume|tt\.(addptr|atomic_cas|atomic_rmw|bitcast|broadcast"
    r"|clampf|dot|elementwise_inline_asm|expand_dims|extern_elementwise|func|get_num_programs|get_program_id|int_to_ptr"
    r"|join|load|make_range|mulhiui|precise_divf|precise_sqrt|ptr_to_int|reduce|reduce\.return|reshape|return|scan"
    r"|scan\.return|splat|split|store|trans)"
)
_SOUND_PRODUCTS = (["f16", "f16", "f32"], ["f32", "f32", "f32"])
_SMALLEST_SIDE = 16


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    module = Module(ir.replace("ttg.barrier all\n", "gpu.barrier\n"))  # tl.debug_barrier
    products = find_products(module)
    if not (on_tensor_cores := [product for product in products if product.kind == "fp16"]):
        return None
    for operation in module.walk():
        if not _SAME_OPERATIONS.fullmatch(operation.name):
            raise UnknownFormError(f"uses {operation.name}, which Triton 3.2's back end may not compile alike")
    for product in products:
        shapes = list(map(shape_of, product.types))
        if product.elements not in _SOUND_PRODUCTS or len(shapes[0]) != 2 or min(map(min, shapes)) < _SMALLEST_SIDE:
            raise UnknownFormError("has a product that is batched, has a side below 16, or is not fp16 summed in fp32")
    bound = reordering_bound(module)
    without_narrow_floats(module)
    _keep_layouts_apart(module, on_tensor_cores)
    return Rewritten(str(module), bound)


def _keep_layouts_apart(module: Module, products: list[Product]) -> None:
    """That back end aborts on most work in the tensor cores' layout, and multiplies wrongly by a tile that it has
    transposed in shared memory. So all else gets its values in plain registers."""
    defined = module.definitions()
    sums = {}
    for operation, (*factors, accumulator), types in products:
        for factor, kind in zip(factors, types, strict=False):
            if factor in defined and defined[factor].name == "tt.trans":
                _relay(module, operation, factor, kind)
        (result,) = operation.results
        if accumulator in defined and not defined[accumulator].name.startswith(("arith.constant", "tt.dot", "scf.")):
            # Added afterwards, it need not pass into that layout and out again.
            zero = module.new_value()
            alone = module.new_value()
            operation.insert_before(f"{zero} = arith.constant dense<0.0> : {types[-1]}")
            operation.insert_after(f"{result} = arith.addf {accumulator}, {alone} : {types[-1]}")
            operation.use({accumulator: zero})
            operation.line = operation.line.replace(result, alone, 1)
            result = alone
        sums[result] = types[-1]

    _follow_through_regions(module, sums)
    accumulating = {product.operation for product in products}
    for operation in module.walk():
        if operation.name not in ("scf.for", "scf.yield"):
            used = operation.operands[:2] if operation in accumulating else operation.operands
            for value in dict.fromkeys(filter(sums.__contains__, used)):
                _relay(module, operation, value, sums[value])


def _follow_through_regions(module: Module, types: dict[str, str]) -> None:
    """Adds the other names that loops and branches give to these values."""
    links: list[tuple[str, str]] = []
    for operation in module.walk():
        if operation.name == "scf.yield" and operation.parent and operation.parent.name in ("scf.for", "scf.if"):
            links += zip(operation.operands, operation.parent.results, strict=True)
            links += zip(operation.operands, operation.parent.arguments[1:], strict=False)
        elif operation.name == "scf.for":
            links += zip(operation.operands[3:], operation.arguments[1:], strict=True)
    while found := {later: types[earlier] for earlier, later in links if earlier in types and later not in types}:
        types |= found


def _relay(module: Module, user: Operation, value: str, kind: str) -> None:
    """A join takes only plain registers."""
    pair = module.new_value()
    copy = module.new_value()
    joined = tensor_type([*shape_of(kind), 2], element_of(kind))
    user.insert_before(
        f"{pair} = tt.join {value}, {value} : {kind} -> {joined}",
        f"{copy}, {module.new_value()} = tt.split {pair} : {joined} -> {kind}",
    )
    user.use({value: copy})


VOLTA_PRODUCTS = Lowering(
    name="volta-products",
    effect="fp16 products run on tensor cores, which add their terms in another order than multiply-adds do.",
    stage="handover",
    concerns=r"tt\.dot",
    rewrite=_rewrite,
    has=frozenset({"mma"}),
    lacks=frozenset({"ldmatrix"}),
)
