"""Keeps ptxas from knowing an operand that it would get wrong: a negation, a masked float, or a packed value.

Each such operand has a zero added to it that ptxas cannot know to be one, the top bit of the grid's width. That sum
and a negation become one instruction, and a constant's sum is taken once for the whole warp.
"""

import functools
import itertools
from collections.abc import Callable

from strata_kernels.faults.dataflow import Endangered, split_functions
from strata_kernels.faults.instructions import Instruction, rewrite_instructions
from strata_kernels.faults.masks import endangered_masks, has_narrowing
from strata_kernels.faults.negations import endangered_negations
from strata_kernels.faults.packed_atomics import endangered_pairs
from strata_kernels.faults.packed_sums import endangered_constants
from strata_kernels.lowering.model import Lowering, Rewritten

_ZERO = ".reg .b32 $s_zero; mov.u32 $s_zero, %nctaid.x; shr.u32 $s_zero, $s_zero, 31;"
_NARROW_ZERO = ".reg .b16 $s_zero16; cvt.u16.u32 $s_zero16, $s_zero;"


def _with_hidden(instruction: Instruction, endangered: list[str]) -> str:
    is_narrow = not {"s16", "b16"}.isdisjoint(instruction.parts)
    bits, zero = (16, "$s_zero16") if is_narrow else (32, "$s_zero")
    statements = [_ZERO, _NARROW_ZERO] if is_narrow else [_ZERO]
    operands = list(instruction.operands)
    for place in range(1, len(operands)):
        if operands[place] in endangered:
            kept = f"$s_kept{place}"
            statements.append(f".reg .b{bits} {kept}; add.s{bits} {kept}, {operands[place]}, {zero};")
            operands[place] = kept
    return f"{{ {' '.join(statements)} {instruction._replace(operands=operands)} }}"


def _hide_in(function: str, endangered: Endangered) -> str:
    indices = itertools.count()

    def rewrite(instruction: Instruction) -> str | None:
        operands = endangered.get(next(indices))
        return _with_hidden(instruction, operands) if operands else None

    return (rewrite_instructions(function, rewrite) or function) if endangered else function


def _hide(find: Callable[[str], Endangered], ptx: str, task: object = None) -> Rewritten | None:
    text = "".join(_hide_in(function, find(function)) for function in split_functions(ptx))
    return Rewritten(text) if text != ptx else None


KEPT_NEGATIONS = Lowering(
    name="kept-negations",
    effect="A negated input of an integer min or max gets a zero added. That avoids a ptxas bug and changes no result.",
    stage="ptx",
    concerns="",  # LLVM makes minima and maxima of much else
    rewrite=functools.partial(_hide, endangered_negations),
)
KEPT_CONSTANTS = Lowering(
    name="kept-constants",
    effect="A constant in a packed 16-bit sum gets a zero added. That avoids a ptxas bug and changes no result.",
    stage="ptx",
    concerns="",  # LLVM narrows sums of wider types
    rewrite=functools.partial(_hide, endangered_constants),
)
KEPT_PAIRS = Lowering(
    name="kept-pairs",
    effect="The operand of a packed atomic sum gets a zero added. That avoids a ptxas bug and changes no result.",
    stage="ptx",
    concerns="inline_asm",  # Triton's own atomics are in global memory
    rewrite=functools.partial(_hide, endangered_pairs),
)
KEPT_MASKS = Lowering(
    name="kept-masks",
    effect="A narrowed float gets a zero added before a mask. That avoids a ptxas bug and changes no result.",
    stage="ptx",
    concerns="",  # other lowerings write such masks
    rewrite=lambda ptx, task=None: _hide(endangered_masks, ptx) if has_narrowing(ptx) else None,
)
