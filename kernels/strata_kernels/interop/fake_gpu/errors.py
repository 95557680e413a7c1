"""What a program is told when it needs more of a GPU than the fake one has."""

import os
import re
import sys
import traceback
from typing import Any

from strata_kernels.errors import StrataError
from strata_kernels.runtime import driver

_ABOUT_THE_DRIVER = re.compile(
    r"CUDA error|recognized: cuda|CUDA (driver|enabled|backend)|NVIDIA driver|[Nn]o (CUDA )?GPUs|libcuda|nvidia-smi"
)


class NeedsGpuError(StrataError):
    """A workload that is recorded or simulated with no GPU made a call that has no stand-in."""

    @classmethod
    def of(cls, call: str, cause: object = "") -> "NeedsGpuError":
        detail = f" ({str(cause).strip().splitlines()[0][:160]})" if cause else ""
        if driver.simulators and "STRATA_RECORDING" not in os.environ:
            return cls(f"{call} needs a real GPU{detail}, and this one is simulated. Run the workload without it.")
        return cls(
            f"{call} needs a real GPU{detail}, and this workload is being recorded with none. Record it on a machine "
            "with a GPU, or skip that call when the variable STRATA_RECORDING is no-gpu."
        )


def explain_crashes() -> None:
    """Adds the call and the way on, if the process dies of something that went past our stand-ins to the driver."""
    report = sys.excepthook

    def explained(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if not isinstance(error, NeedsGpuError) and _ABOUT_THE_DRIVER.search(str(error)):
            frames = zip(traceback.walk_tb(trace), traceback.extract_tb(trace), strict=True)
            lines = [each.line for (frame, _), each in frames if not _is_a_helper(frame.f_globals.get("__name__", ""))]
            error.add_note(NeedsGpuError.of(f"`{lines[-1]}`" if lines and lines[-1] else "That call").cause)
        report(kind, error, trace)

    sys.excepthook = explained


def _is_a_helper(module: str) -> bool:
    return module.partition(".")[0] in {"torch", "strata_kernels", *sys.stdlib_module_names} - {"__main__"}
