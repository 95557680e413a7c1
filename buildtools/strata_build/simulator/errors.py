"""The ways in which the simulator does not run a kernel to its end."""

from typing import TYPE_CHECKING

from strata_kernels.errors import StrataError

if TYPE_CHECKING:
    from strata_build.simulator.faults import FaultReport


class UnknownPtxError(StrataError):
    """A kernel uses something that the simulator does not know. Inside the simulator, the cause completes "it has"."""


class RefusedLaunchError(StrataError):
    """A real driver would refuse this launch too."""


class FaultError(StrataError):
    """A kernel did something wrong, which a real card may hide."""

    def __init__(self, report: "FaultReport") -> None:
        super().__init__(str(report))
        self.report = report
