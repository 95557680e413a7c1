"""What a lowering is, and what it may ask of the compiler."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from strata_kernels.format.entries import AppliedLowering

# Where a lowering runs:
#   "ttir"      after Triton's first stage, which has inlined the kernel's helpers
#   "handover"  after those, and then the arch's older back end takes the IR over
#   "staging"   after those, on the same IR, if it was not handed over
#   "layouts"   inside the second stage: each tensor has a layout, and no product has its instructions yet
#   "scheduled" after the second stage, which has given tiles their places in shared memory
#   "ptx"       after the last stage, in the driver's own process, so that cells can share a compile
Stage = Literal["ttir", "handover", "staging", "layouts", "scheduled", "ptx"]


class UnknownFormError(Exception):
    """The code has a form that a lowering was not written for. The message completes a sentence that starts "it"."""


class Task(NamedTuple):
    """What a lowering may know of the compile that it is part of."""

    lowerings: Sequence[str]  # all that are tried
    arch: int
    features: Collection[str]  # the arch's
    threads: int
    stages: int
    pieces: int  # into how many each product must be cut, at least
    unrolled: int  # how many of one product's multiply-adds a thread should have in a row
    exact: bool  # the project keeps products off tensor cores of another type
    ieee_by_default: bool  # a product's IEEE precision may come from Triton's setting, and not from its author
    coalesces: bool = True  # loads and stores get the layouts that suit memory, at the price of changing layout
    held: int = 0  # how many operands that a loop does not change should wait in registers


class Compiler(Protocol):
    """The back end that is at work, over IR as text."""

    task: Task

    def choose_product_instructions(self, ir: str) -> str: ...

    def turn_descriptors_into_pointers(self, ir: str) -> str: ...


class Rewritten(NamedTuple):
    text: str
    # How far a float output may differ from the unlowered kernel's, over that output's largest magnitude.
    bound: float = 0.0


@dataclass(frozen=True)
class Lowering:
    name: str
    effect: str  # on results, in one sentence
    stage: Stage
    concerns: str  # a pattern. Where the front end's IR lacks it, the lowering is not even tried
    # Takes IR and a Compiler, or PTX and a Task. Gives None for code that it has no reason to change, and raises
    # UnknownFormError rather than guess.
    rewrite: Callable[..., Rewritten | None]
    has: frozenset[str] = frozenset()  # it serves an arch with all of these features
    lacks: frozenset[str] = frozenset()  # and none of these
    stands_in_for: str = ""  # it is used only where this optional one is not
    finish: Callable[[str], str] | None = None  # a second half, on the LLVM IR of code that `rewrite` has changed

    def serves(self, features: frozenset[str]) -> bool:
        return self.has <= features and not self.lacks & features


def apply(lowerings: Iterable[Lowering], text: str, context: Compiler | Task) -> tuple[str, list[AppliedLowering]]:
    """The new code, and the lowerings that changed it."""
    applied = []
    for lowering in lowerings:
        if rewritten := lowering.rewrite(text, context):
            text = rewritten.text
            applied.append(AppliedLowering(lowering.name, lowering.effect, rewritten.bound))
    return text, applied
