"""fp16 products on Turing's tensor cores.

Triton still knows Turing's instructions, but the pass that gives a product its tensor-core layout turns down any arch
before Ampere. So that pass alone is run as for Ampere, on the fp16 products alone, and their layouts are then marked as
Turing's. Every other pass, and every other product, goes as Triton compiles it for the real arch.
"""

import re

from strata_build.compiling.triton.lowering.model import Compiler, Lowering, Rewritten, UnknownFormError
from strata_build.compiling.triton.lowering.products import (
    TENSOR,
    VALUE,
    MatrixProduct,
    element_of,
    find_products,
    reordering_bound,
)

_TARGET = re.compile(r'ttg\.target = "cuda:\d+"')
_AMPERE_TARGET = 'ttg.target = "cuda:80"'
_LAYOUT = "#ttg.nvidia_mma<{"
_AMPERE_LAYOUT, _TURING_LAYOUT = (f"{_LAYOUT}versionMajor = 2, versionMinor = {minor}," for minor in (0, 1))
_HIDDEN = re.compile(
    rf"^ *({VALUE}) = builtin\.unrealized_conversion_cast (.*) : (.*) to {TENSOR} \{{product = (\d+) : i64\}}$",
    re.MULTILINE,
)


def _rewrite(ir: str, compiler: Compiler) -> Rewritten | None:
    products = find_products(ir)
    others = [product for product in products if not _is_turings(product)]
    if len(others) == len(products):
        return None
    if len(targets := _TARGET.findall(ir)) != 1 or _LAYOUT in ir:
        raise UnknownFormError("has tensor-core layouts already, or does not name one target")

    text = _TARGET.sub(_AMPERE_TARGET, ir)
    for index, product in enumerate(others):
        text = text.replace(f"{product.line}\n", f"{_hide(product, index)}\n", 1)
    text = compiler.choose_product_instructions(text)
    if not text.count(_LAYOUT) == text.count(_AMPERE_LAYOUT) > 0 or text.count(_AMPERE_TARGET) != 1:
        raise UnknownFormError("was given no tensor-core layout, or one of an unknown form")
    text = text.replace(_AMPERE_LAYOUT, _TURING_LAYOUT).replace(_AMPERE_TARGET, targets[0])
    text = _HIDDEN.sub(lambda cast: _reveal(others[int(cast[4])], cast), text)
    if "unrealized_conversion_cast" in text or len(find_products(text)) != len(products):
        raise UnknownFormError("lost a product while its layouts were chosen")
    return Rewritten(text, reordering_bound(ir))


def _is_turings(product: MatrixProduct) -> bool:
    elements = list(map(element_of, product.types))
    return not product.scaled and elements in (["f16", "f16", "f32"], ["f16", "f16", "f16"])


def _hide(product: MatrixProduct, index: int) -> str:
    """As an op that no pass looks into."""
    cast = f"builtin.unrealized_conversion_cast {', '.join(product.operands)} : {', '.join(product.types)}"
    return f"{product.result} = {cast} to {product.types[-1]} {{product = {index} : i64}}"


def _reveal(product: MatrixProduct, cast: re.Match[str]) -> str:
    """The product again, with the new names that printing gave to its values and layouts."""
    values, types = iter([cast[1], *re.findall(VALUE, cast[2])]), iter(re.findall(TENSOR, cast[3]))
    return re.sub(TENSOR, lambda _: next(types), re.sub(VALUE, lambda _: next(values), product.line))


TURING_PRODUCTS = Lowering(
    name="turing-products",
    effect="fp16 products run on tensor cores, which add their terms in another order than multiply-adds do.",
    stage="layouts",
    concerns=r"tt\.dot",
    rewrite=_rewrite,
    has=frozenset({"mma", "ldmatrix"}),
    lacks=frozenset({"mma-k16"}),
    optional=True,
)
