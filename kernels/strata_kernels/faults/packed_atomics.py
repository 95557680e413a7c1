"""Finds the pairs of 16-bit floats whose upper one ptxas may lose in an atomic sum in shared memory.

Where the pair was cut from a 64-bit value, it takes the upper float from the wrong word of that value.
"""

import re
from collections import defaultdict

from strata_kernels.faults.dataflow import Endangered, names_in, reached
from strata_kernels.faults.instructions import Instruction, read_instructions

# Without a space, an address may be in shared memory.
_PACKED_ATOMIC = re.compile(r"\b(?:atom|red)(?:\.(?!global\b)[\w:]+)*\.b?f16x2\b")
_WIDE_TYPES = frozenset({"b64", "u64", "s64", "f64", "b128"})
_NEW_BITS = frozenset({"ld", "atom", "fma"})  # ptxas cannot find their results to be copies of their operands
_PRIVATE = "local", "param"  # which ptxas may turn into registers


def has_packed_atomic(ptx: str) -> bool:
    return "f16x2" in ptx and bool(_PACKED_ATOMIC.search(ptx))


def endangered_pairs(function: str) -> Endangered:
    """The pairs that may have been cut from a wider value."""
    if not has_packed_atomic(function):
        return {}
    instructions = list(read_instructions(function))
    forward: defaultdict[str, list[str]] = defaultdict(list)
    wide = []
    for instruction in instructions:
        written = names_in(instruction.operands[:1])
        if _may_be_wide(instruction):
            wide += written
        if instruction.parts[0] not in _NEW_BITS:
            for name in names_in(instruction.operands[1:]):
                forward[name] += written
    cut = reached(wide, forward)
    found = {}
    for index, (_, parts, operands) in enumerate(instructions):
        if _PACKED_ATOMIC.match(".".join(parts)):
            pair = operands[2 if parts[0] == "atom" else 1]
            if pair in cut:
                found[index] = [pair]
    return found


def _may_be_wide(instruction: Instruction) -> bool:
    opcode, *qualifiers = instruction.parts
    is_private = opcode == "ld" and any(each.startswith(_PRIVATE) for each in qualifiers)
    return is_private or not _WIDE_TYPES.isdisjoint(qualifiers)
