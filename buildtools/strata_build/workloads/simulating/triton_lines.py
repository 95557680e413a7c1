"""Finds the source line of a fault in a Triton kernel's image.

An image holds no line numbers, so that moving a kernel down its file changes nothing. Plain Triton's code has them, so
the launch is made again with that.
"""

import contextlib
import inspect
from dataclasses import replace
from typing import Any

from strata_build.simulator.driver import Driver
from strata_build.simulator.faults import HANGS, FaultReport
from strata_build.workloads.references import Reference
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.plain_kernel import NoReferenceError


def with_lines(report: FaultReport, driver: Driver, reference: Reference, grid: Any, bound: Arguments) -> FaultReport:
    try:
        function = reference.function
        values = reference.values(bound)
        reference.plain.compile(values)
    except NoReferenceError as error:
        return replace(report, note=f"Its source line is not known, since {error.cause}.")
    with driver.apart() as events, contextlib.suppress(RuntimeError):
        reference.plain.launch(grid, values)
    for again in events:
        # The first run may have left a lock taken, so that the second hangs in another way.
        if isinstance(again, FaultReport) and (again.kind == report.kind or {again.kind, report.kind} <= HANGS):
            sources = [site.source for site in again.sites]
            return report.with_sources(sources)
    start = f"{inspect.getsourcefile(function.fn)}:{function.fn.__code__.co_firstlineno}"
    return replace(report, note=f"Plain Triton's code for the kernel at {start} has no such fault in this launch.")
