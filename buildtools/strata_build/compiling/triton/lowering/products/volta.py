"""fp16 products on Volta's tensor cores, which only Triton 3.2's back end can use.

The project's own front end has settled what the kernel means, so the older back end gets its IR. That is sound only for
operations and types that mean the same to both releases, and those are listed here. For any other kernel the project's
own back end gives multiply-adds.
"""

import re

from strata_build.compiling.triton.lowering.model import Compiler, Lowering, Rewritten, UnknownFormError
from strata_build.compiling.triton.lowering.products import element_of, find_products, reordering_bound, shape_of

_OPERATION = re.compile(r'^ *(?:%[^=\n]* = )?"?(\w+\.[\w.]+)', re.MULTILINE)
_SAME_DIALECTS = ("arith.", "math.", "scf.", "cf.")
_SAME_OPERATIONS = frozenset(
    f"tt.{name}"
    for name in [
        "addptr",
        "atomic_cas",
        "atomic_rmw",
        "bitcast",
        "broadcast",
        "clampf",
        "dot",
        "elementwise_inline_asm",
        "expand_dims",
        "extern_elementwise",
        "func",
        "get_num_programs",
        "get_program_id",
        "int_to_ptr",
        "join",
        "load",
        "make_range",
        "mulhiui",
        "precise_divf",
        "precise_sqrt",
        "ptr_to_int",
        "reduce",
        "reduce.return",
        "reshape",
        "return",
        "scan",
        "scan.return",
        "splat",
        "split",
        "store",
        "trans",
    ]
) | {"gpu.barrier", "llvm.intr.assume"}
# 3.2 has no conversions for these on Volta, and would multiply bf16's bits as if they were fp16's.
_UNSOUND_TYPE = re.compile(r"(?<![a-wyzA-Z_])(bf16|f8E\w+)")
_SOUND_PRODUCTS = (["f16", "f16", "f32"], ["f32", "f32", "f32"])


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    products = find_products(ir)
    if not any(product.kind == "fp16" for product in products):
        return None
    ir = ir.replace("ttg.barrier all\n", "gpu.barrier\n")  # tl.debug_barrier
    for name in _OPERATION.findall(ir):
        if name not in _SAME_OPERATIONS and not name.startswith(_SAME_DIALECTS):
            raise UnknownFormError(f"uses {name}, which Triton 3.2's back end may not compile alike")
    if unsound := _UNSOUND_TYPE.search(ir):
        raise UnknownFormError(f"uses {unsound[1]}, which Triton 3.2's back end lacks on Volta")
    for product in products:
        if list(map(element_of, product.types)) not in _SOUND_PRODUCTS or len(shape_of(product.types[0])) != 2:
            raise UnknownFormError("has a product that is batched, or is not of fp16 or fp32 with an fp32 sum")
        if min(size for operand in product.types for size in shape_of(operand)) < 16:
            raise UnknownFormError("has a product with a side below 16")
    return Rewritten(ir, reordering_bound(ir))


VOLTA_PRODUCTS = Lowering(
    name="volta-products",
    effect="fp16 products run on tensor cores, which add their terms in another order than multiply-adds do.",
    stage="handover",
    concerns=r"tt\.dot",
    rewrite=_rewrite,
    has=frozenset({"mma"}),
    lacks=frozenset({"ldmatrix"}),
    optional=True,
)
