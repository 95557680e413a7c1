"""The verifier, inside each process of a workload. It stands between each launch and its image."""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import strata_kernels
from strata_build.workloads.hooks import append_row, cache_of
from strata_build.workloads.memory import tensor_of
from strata_build.workloads.references import Reference
from strata_build.workloads.verifying.budget import Budget, Tally
from strata_build.workloads.verifying.findings import RunFinding
from strata_build.workloads.verifying.tolerance import tolerance_for
from strata_kernels import Cache, StrataError, UnsupportedError
from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import Arguments, leaves
from strata_kernels.interop.triton.plain_kernel import NoReferenceError
from strata_kernels.live import images
from strata_kernels.runtime.discovery import Installed, installed_projects
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.kinds import kind_named
from strata_kernels.runtime.launchers import Launcher, as_function
from strata_kernels.runtime.selection import Selection
from strata_matrix.faults import FAULTS

if TYPE_CHECKING:
    from strata_build.workloads.verifying.comparison import Comparison
    from strata_build.workloads.verifying.simulated import SimulatedRuns


def install(
    cell_folder: str | None, findings: str, seconds: float, simulated: list[Any] | None = None, launch_limit: float = 0
) -> None:
    """With no cell, it is live compiles that are verified."""
    verifier = Verifier(findings, seconds)
    if simulated:
        from strata_build.workloads.verifying.simulated import SimulatedRuns

        verifier.simulator = SimulatedRuns(Device(*simulated), launch_limit, verifier.note)
    if cell_folder is None:
        for project in installed_projects():
            strata_kernels.provide(Cache(project, installed=Installed(project, (), {}, None)))
        images.observers.append(verifier)
        strata_kernels.activate()
        return
    cache = cache_of(cell_folder)
    cache.observer = verifier
    strata_kernels.provide(cache)
    strata_kernels.activate(cache.installed.project, on_miss="compile")


class Verifier:
    """Appends a line to its file for each launch that it compares, and for each reason why it cannot."""

    def __init__(self, file: str, seconds: float) -> None:
        self.lock = threading.RLock()
        self._file = file
        self._noted: set[RunFinding] = set()
        self.budget = Budget(seconds)
        self.uncompared = Tally(Path(file).parent)
        self.simulator: SimulatedRuns | None = None

    def served(self, selection: Selection, variant: Variant, launcher: Launcher, function: Any) -> Launcher:
        return _CheckedLaunch(self, selection, variant, launcher, function)

    def missed(self, error: StrataError) -> None:
        self.note(RunFinding("left out" if isinstance(error, UnsupportedError) else "missed", str(error)))

    def note(self, finding: RunFinding) -> None:
        if finding.result == "skipped" and finding.kernel:
            self.uncompared.add(finding.kernel)
        if finding.compared or finding not in self._noted:
            self._noted.add(finding)
            append_row(self._file, asdict(finding))


class _CheckedLaunch:
    """Takes the place of one variant's launcher."""

    def __init__(
        self, verifier: Verifier, selection: Selection, variant: Variant, launcher: Launcher, function: Any
    ) -> None:
        self._verifier = verifier
        self._selection = selection
        self._variant = variant
        self._reference = Reference(selection, variant, function)
        self._from_wheel = as_function(launcher, variant)
        self._about = RunFinding(
            "skipped", kernel=variant.kernel, variant=variant.label, products=_products(selection, variant)
        )

    def __call__(self, grid: Any, bound: Arguments) -> None:
        # Restoring memory would undo what another thread's launch wrote meanwhile.
        with self._verifier.lock:
            if reason := self._why_not(grid, bound):
                self._verifier.note(replace(self._about, detail=reason))
            elif self._compare(grid, bound):
                return
            self._from_wheel(grid, bound)

    def _why_not(self, grid: Any, bound: Arguments) -> str | None:
        if not kind_named(self._variant.kind).is_triton:
            return "a CUDA kernel has no reference"
        torch = sys.modules.get("torch")
        pointers = [leaf for leaf in leaves(list(bound.values())) if hasattr(leaf, "data_ptr")]
        if not torch or any(tensor_of(leaf) is None for leaf in pointers):
            return "only the memory of torch tensors can be saved"
        if torch.cuda.is_current_stream_capturing():
            return "a launch cannot be compared while a CUDA graph is captured"
        budget = self._verifier.budget
        sizes = tuple(grid(self._variant.meta | bound) if callable(grid) else grid)
        if not budget.admits(self._variant, sizes, bound):
            return f"the budget of {budget.seconds:g} s was spent. Give a larger --budget"
        return None

    def _compare(self, grid: Any, bound: Arguments) -> bool:
        """Whether the launch was run."""
        from strata_build.workloads.verifying.comparison import compare_runs

        try:
            plain = self._reference.plain
            values = self._reference.values(bound)
            reference = plain.compile(values)
        except NoReferenceError as error:
            self._verifier.note(replace(self._about, detail=error.cause))
            return False
        if reference.makes_pointers:
            self._verifier.note(
                replace(self._about, detail="it takes addresses as integers, whose memory cannot be saved")
            )
            return False
        about = replace(self._about, reference=f"sm{reference.arch}")
        loaded = self._selection.image_of(self._variant)[0]
        ptx = self._reference.own_ptx
        tolerance = tolerance_for(self._variant, ptx, reference, replayed=loaded == self._variant.ptx)
        ours: Callable[[], None] = functools.partial(self._from_wheel, grid, bound)
        theirs: Callable[[], None] = functools.partial(plain.launch, grid, values)
        if simulator := self._verifier.simulator:
            ours = functools.partial(simulator.run_image, ours, self._reference, grid, bound)
            theirs = functools.partial(simulator.run_reference, theirs)
        from_wheel = functools.partial(self._finish, "the wheel's image", ours)
        through_triton = functools.partial(self._finish, "plain Triton's code", theirs)
        self._synchronize()  # other streams may still be writing
        try:
            with self._verifier.budget.spending():
                comparison = compare_runs(bound, from_wheel, through_triton, tolerance, is_simulated=bool(simulator))
                self._synchronize()
        except NoReferenceError as error:
            self._verifier.note(replace(self._about, detail=error.cause))
            return False
        finding = _judge(about, comparison, expects_repeats=not tolerance.unordered)
        self._verifier.note(_with_avoided_faults(finding, self._variant))
        return True

    def _finish(self, whose: str, launch: Callable[[], None]) -> None:
        """A fault on the GPU would otherwise surface later, under some other kernel's name."""
        self._synchronize()
        try:
            launch()
            self._synchronize()
        except NoReferenceError:
            raise
        except Exception as error:
            cause = str(error) if self._verifier.simulator else str(error).partition("\n")[0]
            self._verifier.note(replace(self._about, result="failed", detail=f"{whose} did not run: {cause}"))
            raise

    def _synchronize(self) -> None:
        sys.modules["torch"].cuda.synchronize(self._selection.device.ordinal)


def _products(selection: Selection, variant: Variant) -> str | None:
    if variant.tensor_cores:
        return "tensor cores"
    return "multiply-adds" if "tt.dot" in selection.manifest.stages().get("ttir", "") else None


def _judge(about: RunFinding, comparison: "Comparison", *, expects_repeats: bool) -> RunFinding:
    if not comparison.wrote:
        return replace(about, detail="a launch changed no memory, so there was nothing to compare")
    if not comparison.gaps:
        return replace(about, result="identical")
    widest = max(comparison.gaps, key=lambda gap: gap.fraction)
    about = replace(about, difference=widest.fraction, allowed=widest.allowed)
    if problems := [gap.problem for gap in comparison.gaps if gap.problem]:
        if expects_repeats and not comparison.repeats:
            problems.append("Two runs of plain Triton differ too, so the kernel may have a race.")
        return replace(about, result="differs", detail=" ".join(problems))
    permuted = ", ".join(gap.name for gap in comparison.gaps if gap.permuted)
    return replace(about, result="close", detail=permuted and f"{permuted} held the same values in another order")


def _with_avoided_faults(finding: RunFinding, variant: Variant) -> RunFinding:
    lowerings = {lowering.name for lowering in variant.lowerings}
    avoided = ", ".join(fault.name for fault in FAULTS if fault.remedy in lowerings)
    if finding.result != "differs" or not avoided:
        return finding
    hint = f"The wheel avoids a known fault ({avoided}) that plain Triton may have here, so check both against torch."
    return replace(finding, detail=f"{finding.detail} {hint}")
