"""What the compiler driver takes and gives, and what it asks of its caller's compilers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from strata_kernels.format.entries import AppliedLowering, LaunchOptions
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.format.signature import Constants, Json
from strata_kernels.lowering.model import Task
from strata_matrix import Cell, Version

FrontEnd = Callable[[Constants, Constants], KernelIr]  # from constexprs and launch options. It raises RefusedError
WORKER = f"{__package__}.worker"  # it is run and not imported, so a store cannot find its code by itself


@dataclass(frozen=True)
class Candidate:
    """One config of a variant."""

    config: Constants
    front_end: FrontEnd
    constexprs: Sequence[str]
    identity: str
    unproved: str | None = None  # why the identity may not cover all that the front end reads
    tuned_for: tuple[str, ...] = ()
    override: dict[str, int] = field(default_factory=dict)  # what it is built with in place of the caller's values
    without: str = ""  # one of `table.SWITCHES`, which the card was faster without
    # The kernel's file and line that has the largest operation that a pattern matches, or else its first line.
    locate: Callable[[str], str] = lambda pattern: ""


@dataclass(frozen=True)
class CompileRequest:
    """One variant, with its configs in order of preference."""

    cell: Cell
    kernel: str
    label: str
    constants: Constants
    candidates: tuple[Candidate, ...]
    general: bool = False
    all_configs: bool = False  # it wants an image of each config that fits, with each switch on and off
    instructions: tuple[str, ...] = ()  # those that an image must have
    exact_products: bool = False
    grid: frozenset[str] = frozenset()  # the constants that its grid function reads
    keeps_stages: bool = False  # it wants the IR of each of Triton's stages too
    has_rivals: bool = False  # other requests have other configs, so one that spills beyond help is not worth fitting


@dataclass(eq=False)
class RefusedError(Exception):
    """A config cannot be built, and trying again would not change that."""

    reason: str  # it completes a sentence that starts "it"
    by_compiler: bool = False  # so that it might do better with fewer lowerings
    shared: int | None = None  # set if it is too large
    by_launcher: bool = False  # only Triton's own launcher could start it
    is_hopeless: bool = False  # it was given up for its rivals, and would build by itself


def raise_failure(answer: Json) -> None:
    """For a worker's answer."""
    if "error" in answer:
        raise RefusedError(f"fails in {answer['error']}", by_compiler=True)
    if "refused" in answer:
        raise RefusedError(**answer["refused"])


@dataclass(frozen=True)
class BackEndJob:
    """Plain data: running it needs Triton, and neither the kernel's module nor torch."""

    task: Task
    shared_limit: int
    ptx_version: int
    ir: str
    is_gluon: bool
    options: LaunchOptions
    settings: dict[str, str]
    keeps_stages: bool = False

    @classmethod
    def from_json(cls, row: Json) -> "BackEndJob":
        return replace(cls(**row), task=Task(*row["task"]), options=LaunchOptions(*row["options"]))


@dataclass(frozen=True)
class BackEndOutput:
    code: str  # PTX or, if a lowering has handed the kernel over, IR for the arch's older back end
    lowerings: list[AppliedLowering]
    products: list[str]  # the types that it multiplies, as Triton's IR names them
    descriptor_flags: int
    handed_over: bool = False
    # The rest is Triton's metadata.
    name: str = ""
    num_warps: int = 0
    shared: int = 0
    tmem_size: int = 0
    global_scratch_size: int = 0
    global_scratch_align: int = 0
    profile_scratch_size: int = 0
    hidden_parameters: int = 0
    descriptors: list[Json] = field(default_factory=list)
    stages: dict[str, str] = field(default_factory=dict)  # if the job keeps them

    @classmethod
    def from_answer(cls, answer: Json) -> "BackEndOutput":
        """Raises RefusedError."""
        raise_failure(answer)
        return replace(cls(**answer), lowerings=list(map(AppliedLowering._make, answer["lowerings"])))


class LoweredPtx(NamedTuple):
    text: str
    lowerings: list[AppliedLowering]
    opcodes: list[str]


class Cubin(NamedTuple):
    data: bytes
    registers: int
    spills: int
    static_shared: int


class Releases(NamedTuple):
    triton: str  # 3.7.1
    older_triton: str | None  # the back end that the arch's `matmul_triton` names
    cuda: Version
    ptxas: str  # 12.9.86


class Compilers(Protocol):
    """Each method raises RefusedError for a fault of the code. Any other error passes through the driver."""

    releases: Releases

    def run_back_end(self, job: BackEndJob, *, older: bool) -> BackEndOutput:
        """`back_end.compile_job`, in a process that has that Triton."""

    def lower_ptx(self, ptx: str, lowerings: Sequence[str], task: Task) -> LoweredPtx:
        """`table.lower_ptx`, whose result is worth keeping."""

    def assemble(self, ptx: str, target: str, flags: list[str]) -> Cubin: ...
