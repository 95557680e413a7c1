"""What `verify` found for each launch, and what that makes of a cell's wheel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Result = Literal["identical", "close", "differs", "missed", "left out", "skipped", "failed"]
_FAILURES = ("differs", "missed", "failed")


@dataclass(frozen=True)
class RunFinding:
    result: Result
    detail: str = ""
    kernel: str | None = None  # None for a miss, and for what concerns the whole wheel or workload
    variant: str | None = None
    reference: str | None = None  # the arch that plain Triton compiled for
    difference: float = 0.0  # the largest in a float output, as a fraction of that output's largest magnitude
    allowed: float = 0.0  # in the same terms, besides one step of the output's own type
    products: str | None = None  # what its matrix products run on, where that is known

    @property
    def compared(self) -> bool:
        return self.result in ("identical", "close", "differs")

    @property
    def is_failure(self) -> bool:
        return self.result in _FAILURES


@dataclass(frozen=True)
class CellVerdict:
    findings: list[RunFinding]
    levels: dict[str, str]  # the evidence level of each kernel that earned one
    not_compared: list[str]  # the wheel's other kernels and its CUDA libraries
    launches_not_compared: dict[str, int] = field(default_factory=dict)  # for each kernel that had any

    @classmethod
    def of(
        cls, held: set[str], findings: Sequence[RunFinding], uncompared: dict[str, int], level: str
    ) -> "CellVerdict":
        levels = {each.kernel: level for each in findings if each.kernel and each.compared}
        levels |= {each.kernel: "failed" for each in findings if each.kernel and each.is_failure}
        return cls(list(findings), dict(sorted(levels.items())), sorted(held - levels.keys()), uncompared)

    @property
    def ok(self) -> bool:
        return not any(finding.is_failure for finding in self.findings)
