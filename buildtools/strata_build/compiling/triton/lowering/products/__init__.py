"""Lowerings of matrix products, and what they all read from Triton's IR."""

import re
from typing import NamedTuple

from strata_build.compiling.triton.lowering.model import UnknownFormError

# A tensor's layout may nest: tensor<16x16xf16, #ttg.dot_op<{opIdx = 0, parent = #blocked}>>.
TENSOR = r"tensor<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>"
VALUE = r"%[\w$.-]+(?:#\d+)?"
_ANY_PRODUCT = re.compile(r"^ *%\S+ = \"?tt\.dot.*", re.MULTILINE)
_PRODUCT = re.compile(rf" *({VALUE}) = tt\.(dot|dot_scaled) (.*) : ({TENSOR}(?:(?:,| \*| ->) {TENSOR})+)")
_SHAPE = re.compile(r"tensor<((?:\d+x)+)(\w+)[,>]")
_NAMES = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "i8": "int8"}


class MatrixProduct(NamedTuple):
    line: str
    result: str
    operands: list[str]
    types: list[str]  # of the operands, of which the last is the accumulator
    scaled: bool

    @property
    def kind(self) -> str:
        """What it multiplies, as a kernel's author would say it."""
        element = element_of(self.types[0])
        return "dot_scaled" if self.scaled else "fp8" if element.startswith("f8") else _NAMES.get(element, element)


def find_products(ir: str) -> list[MatrixProduct]:
    return list(map(_read, _ANY_PRODUCT.findall(ir)))


def _read(line: str) -> MatrixProduct:
    if found := _PRODUCT.fullmatch(line):
        operands, types = re.findall(VALUE, found[3]), re.findall(TENSOR, found[4])
        if len(operands) == len(types) and all(map(_SHAPE.match, types)):
            return MatrixProduct(line, found[1], operands, types, found[2] == "dot_scaled")
    raise UnknownFormError(f"has a product of an unknown form, `{line.strip()[:200]}`")


def element_of(tensor: str) -> str:
    return str(_SHAPE.findall(tensor)[0][1])


def shape_of(tensor: str) -> list[int]:
    return list(map(int, _SHAPE.findall(tensor)[0][0].split("x")[:-1]))


def reordering_bound(ir: str) -> float:
    """For products whose sums are taken in another order, and so rounded differently.

    A sum in fp32 hardly moves, but that can tip a later rounding to a narrower type, so the bound is two steps of the
    narrowest that the kernel rounds to. A sum in fp16 is rounded at every term by multiply-adds, and drifts.
    """
    in_fp16 = any(element_of(product.types[-1]) == "f16" for product in find_products(ir))
    steps = {"f8E5": 2**-2, "f8E4": 2**-3, "bf16": 2**-7, "f16": 2**-10}
    rounded_to = re.findall(r"= (?:arith\.truncf|tt\.fp_to_fp) .*(?: to|->) (?:tensor<[\dx]*)?(f8E\d|b?f16)", ir)
    return max([2**-4 if in_fp16 else 2**-13, *(2 * steps[name] for name in rounded_to)])
