"""The [[widen]] tables, which ask for a recorded kernel with more values and dtypes."""

from dataclasses import dataclass
from typing import Any

from strata_build.project.fields import Choices, Fields, as_choices
from strata_build.project.formulas import Formula
from strata_build.project.types import dtype_name
from strata_kernels.format.signature import Constants, Json
from strata_matrix import Arch

_POWERS = "powers-of-two"


@dataclass(frozen=True)
class Widening:
    key: str  # in its file
    functions: tuple[str, ...]  # patterns
    archs: tuple[Arch, ...]  # empty for all
    constants: Choices  # every combination is built
    rows: tuple[Constants, ...]  # values that go together
    follow: dict[str, Formula]  # each may read those before it
    types: dict[str, list[str]]  # by Triton's long names, as a constant spells them

    @property
    def names(self) -> set[str]:
        """The constants and options that it sets."""
        return {*self.constants, *self.follow, *(name for row in self.rows for name in row)}


def read_widening(fields: Fields, key: str, table: Json) -> Widening:
    def values_of(name: str, written: Any) -> Any:
        if not (isinstance(written, dict) and _POWERS in written):
            return fields.constant(f"{key}.constants.{name}", written)
        low, high = written[_POWERS]
        if not (powers := [1 << bit for bit in range(high.bit_length()) if 1 << bit >= low]):
            raise fields.error(f"{key}.constants.{name}", f"no power of two is from {low} to {high}. Widen the range.")
        return powers

    def dtype(written: str) -> str:
        return str(fields.parsed(f"{key}.types", dtype_name, written))

    if not table.keys() & {"constants", "rows", "types"}:
        raise fields.error(key, "it adds nothing. Give it `constants`, `rows` or `types`.")
    function = table["function"]
    return Widening(
        key=key,
        functions=(function,) if isinstance(function, str) else tuple(function),
        archs=fields.archs(f"{key}.arch", table["arch"]) if "arch" in table else (),
        constants=as_choices({name: values_of(name, each) for name, each in table.get("constants", {}).items()}),
        rows=tuple(
            {name: fields.constant(f"{key}.rows.{name}", value) for name, value in row.items()}
            for row in table.get("rows", ())
        ),
        follow={
            name: fields.parsed(f"{key}.follow.{name}", Formula.parse, text)
            for name, text in table.get("follow", {}).items()
        },
        types={dtype(old): list(map(dtype, new)) for old, new in as_choices(table.get("types", {})).items()},
    )
