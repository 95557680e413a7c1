"""The verifier's runs, where the card is simulated."""

import functools
from collections.abc import Callable
from typing import Any

from strata_build.simulator.card import simulate_card
from strata_build.simulator.driver import Event, RefusedKernel, Skipped
from strata_build.simulator.faults import FaultReport
from strata_build.simulator.options import Options
from strata_build.workloads.references import Reference
from strata_build.workloads.simulating.triton_lines import with_lines
from strata_build.workloads.verifying.findings import RunFinding
from strata_kernels.errors import StrataError
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.plain_kernel import NoReferenceError
from strata_kernels.runtime.driver import Device


class SimulatedRuns:
    """A run raises NoReferenceError if it leaves nothing to compare."""

    def __init__(self, card: Device, launch_limit: float, note: Callable[[RunFinding], None]) -> None:
        self._options = Options(seconds=launch_limit)
        self._driver = simulate_card(card, self._options)
        self._driver.on_event = lambda event: note(_finding_of(event))

    def run_image(self, launch: Callable[[], None], reference: Reference, grid: Any, bound: Arguments) -> None:
        locate = functools.partial(with_lines, driver=self._driver, reference=reference, grid=grid, bound=bound)
        with self._driver.locating(locate):
            self._run(launch, "")

    def run_reference(self, launch: Callable[[], None]) -> None:
        """It is not what ships, so its races are not looked for."""
        self._driver.gpu.options = self._options._replace(checks=False)
        try:
            self._run(launch, "in plain Triton's code, ")
        finally:
            self._driver.gpu.options = self._options

    def _run(self, launch: Callable[[], None], whose: str) -> None:
        with self._driver.apart() as events:
            try:
                launch()
            except RuntimeError:
                if not events:
                    raise
        match events:
            case [Skipped() as skipped, *_]:
                raise NoReferenceError(f"{whose}{_too_long(skipped)}")
            case [event, *_]:
                raise StrataError(str(event))


def _too_long(skipped: Skipped) -> str:
    return f"{skipped} on the simulator. Use smaller inputs, or a larger --launch-limit"


def _finding_of(event: Event) -> RunFinding:
    """For a launch that is run and not compared, such as a CUDA kernel's."""
    match event:
        case Skipped():
            return RunFinding("skipped", f"{_too_long(event)}. Its outputs are incomplete")
        case FaultReport():
            return RunFinding("failed", f"{event}\n  For its source line, run `strata-build simulate --project`.")
        case RefusedKernel():
            return RunFinding("failed", str(event))
