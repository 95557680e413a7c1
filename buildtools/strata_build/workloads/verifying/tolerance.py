"""How far a wheel's image may be from plain Triton's, and still be right."""

from typing import NamedTuple

from strata_kernels.format.entries import Variant
from strata_kernels.interop.triton.arithmetic import Arithmetic, has_coarse_products, instructions_of

# The gap between neighbouring values of a type, as a fraction of the smaller.
_STEPS = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7, "f8E4M3FN": 2.0**-3}
_COARSEST_STEP = 2.0**-2
# In steps of the type that sums are kept in. An assembler may fuse a product and a sum that another leaves apart.
_OTHER_ASSEMBLER = 8
_OTHER_ORDER = 512
_COARSE_PRODUCT = 2.0**-9  # each operand is cut to ten bits


class Tolerance(NamedTuple):
    """Integers must be equal under any tolerance. The default asks that of floats too."""

    fraction: float = 0.0  # of an output's largest finite magnitude
    rounds: bool = False  # an element may also be one step of its own type away
    unordered: bool = False  # the order of atomics shows in the results, so plain Triton differs from itself
    permutes: bool = False  # an output may hold the same values in other places
    own_scales: bool = True  # where an output is small, the fraction is of its magnitudes there


def tolerance_for(variant: Variant, ptx: str, reference: Arithmetic, *, replayed: bool) -> Tolerance:
    """`ptx` is the variant's own."""
    same_code = instructions_of(ptx) == instructions_of(reference.ptx)
    unordered = bool(reference.atomic_sums) or reference.reads_atomics
    if same_code and replayed and not unordered:
        return Tolerance()  # the driver compiles both
    types = reference.rounds_to | reference.atomic_sums
    sums_in = _STEPS["f64" if types == {"f64"} else "f32"]
    fraction = sums_in * (_OTHER_ASSEMBLER if same_code and not unordered else _OTHER_ORDER)
    # The least difference can tip the rounding of a narrow intermediate result, which then moves by a whole step.
    fraction += max((_STEPS.get(kind, _COARSEST_STEP) for kind in types), default=0.0)
    if not same_code and has_coarse_products(ptx + reference.ptx):
        fraction += _COARSE_PRODUCT
    fraction += sum(lowering.bound for lowering in variant.lowerings)
    # An approximate instruction's error is absolute, so it may be all of a small result.
    approximates = any(each.name == "newer-maths" and each.bound for each in variant.lowerings)
    permutes = reference.reads_atomics
    return Tolerance(fraction, rounds=True, unordered=unordered, permutes=permutes, own_scales=not approximates)


def for_other_compiler(step: float, spread: float) -> Tolerance:
    """For a result of CUDA code. `step` is its type's, and `spread` allows for how it varies from run to run."""
    return Tolerance(_OTHER_ORDER * min(step, _STEPS["f32"]) + step + spread, rounds=True)
