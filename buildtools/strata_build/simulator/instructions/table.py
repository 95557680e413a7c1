"""Finds what an instruction does.

A row is a function that takes the modifiers that it knows, and gives C++. A form belongs to the first row that takes
all of its modifiers and has a use for each of its values. So nothing is guessed: any other form is refused by name.
"""

import functools
from collections.abc import Collection

from strata_build.simulator.errors import UnknownPtxError
from strata_build.simulator.instructions import (
    bits,
    bulk_copies,
    comparisons,
    conversions,
    floats,
    integers,
    matrices,
    memory,
    system,
    warp_matrices,
    warps,
)
from strata_build.simulator.instructions.model import Form, Modifiers, NotThisFormError, Row, Semantics

_FAMILIES = (
    integers,
    bits,
    floats,
    comparisons,
    conversions,
    memory,
    bulk_copies,
    warps,
    matrices,
    warp_matrices,
    system,
)
ROWS: list[tuple[Collection[str], Row]] = [each for family in _FAMILIES for each in family.ROWS]


@functools.cache
def semantics_of(form: Form) -> Semantics:
    """Raises UnknownPtxError."""
    name, _, rest = form.opcode.partition(".")
    for row in (row for names, row in ROWS if name in names):
        modifiers = Modifiers(form)
        try:
            semantics = row(modifiers)
        except NotThisFormError:
            continue
        uses_all_values = len(semantics.results) + len(semantics.sources) == sum(form.widths)
        if not modifiers.left and uses_all_values and (modifiers.uses_selectors or not form.selectors):
            return semantics
    raise UnknownPtxError(f"the register %{rest}" if name == "special" else f"the instruction {form.opcode}")
