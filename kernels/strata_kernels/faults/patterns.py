"""The patterns of PTX that the matrix's faults name. Each takes a module of any number of kernels."""

import re
from collections.abc import Callable

from strata_kernels.faults.dataflow import split_functions
from strata_kernels.faults.masks import endangered_masks, has_narrowing
from strata_kernels.faults.negations import endangered_negations
from strata_kernels.faults.packed_atomics import endangered_pairs
from strata_kernels.faults.packed_sums import endangered_constants

PARTIAL_WAIT = re.compile(r"(wgmma\.wait_group\.sync\.aligned)\s+(?!0\s*;)[^;]+;")
# After the accumulators comes the left operand: a list of registers, or else one descriptor of shared memory.
_READS_REGISTERS = re.compile(r"wgmma\.mma_async\S*\s*\{[^}]*\}\s*,\s*\{")
_FP16_ACCUMULATOR = re.compile(r"mma\.sync\S*\.f16\.f16\.f16\.f16\b")
_FP4_PRODUCT = re.compile(r"mma\.sync\S*\.block_scale\S*\.e2m1\b")
# A byte is shifted into a bf16's exponent, something is multiplied in bf16, and there is a product of 16-bit floats.
_STEPS_OF_A_SCALED_PRODUCT = (
    re.compile(r"shl\.b16\s[^;]*,\s*7;"),
    re.compile(r"(?:mul|fma)(?:\.rn)?\.bf16"),
    re.compile(r"mma\S*\.(?:bf16\.bf16|kind::f16)"),
)


def has_wgmma_reading_registers(ptx: str) -> bool:
    """With a wait that leaves it in flight. What comes before the first kernel may be a function that any calls."""
    shared, *kernels = ptx.split(".entry ")
    return any(_READS_REGISTERS.search(shared + each) and PARTIAL_WAIT.search(shared + each) for each in kernels)


PATTERNS: dict[str, Callable[[str], bool]] = {
    "fp16-accumulator": lambda ptx: bool(_FP16_ACCUMULATOR.search(ptx)),
    "fp4-product": lambda ptx: bool(_FP4_PRODUCT.search(ptx)),
    "masked-conversion": lambda ptx: has_narrowing(ptx) and any(map(endangered_masks, split_functions(ptx))),
    "negated-extremum": lambda ptx: any(map(endangered_negations, split_functions(ptx))),
    "packed-atomic": lambda ptx: any(map(endangered_pairs, split_functions(ptx))),
    "packed-constant": lambda ptx: any(map(endangered_constants, split_functions(ptx))),
    "shifted-scales": lambda ptx: all(step.search(ptx) for step in _STEPS_OF_A_SCALED_PRODUCT),
    "wgmma-reads-registers": has_wgmma_reading_registers,
}
