"""A kernel as one list of steps, with no names, scopes or calls left in it."""

from dataclasses import dataclass
from typing import NamedTuple

from strata_build.simulator.instructions.model import Flow, Form
from strata_build.simulator.ptx.storage import Symbol
from strata_build.simulator.ptx.syntax import Statement


class Constant(NamedTuple):
    bits: int


Register = int
Value = Register | Constant


class BranchTarget:
    """A place that branches go to. Each is only itself."""


class Guard(NamedTuple):
    register: Register
    is_inverted: bool


class Step(NamedTuple):
    statement: Statement  # that it comes from
    flow: Flow
    guard: Guard | None = None
    form: Form | None = None  # a branch and an exit have none
    results: tuple[Register, ...] = ()
    sources: tuple[Value, ...] = ()
    offsets: tuple[int, ...] = ()
    target: BranchTarget | None = None
    is_counted: bool = False  # it is the statement itself, and not a part of its translation


@dataclass(frozen=True)
class FlatKernel:
    steps: list[Step | BranchTarget]
    is_wide: list[bool]  # for each register
    parameters: list[Symbol]
    static_shared: int  # dynamic shared memory starts here
    local_bytes: int
