"""Builds one variant: tries its configs in order, and chooses by the compiler's own figures."""

import logging

from strata_build.compiling.tools import Outcome, Tools
from strata_build.compiling.triton.images import BuiltImage, RefusedError, build_image
from strata_build.execution.processes import CompileError
from strata_build.planning.front_ends import FrontEnds
from strata_build.planning.requests import Candidate, Request
from strata_kernels.format.entries import LeftOut, show_values
from strata_matrix import Cell

_Refusals = list[tuple[Candidate, RefusedError]]
_log = logging.getLogger(__name__)


def build_variant(request: Request, cell: Cell, tools: Tools, front_ends: FrontEnds) -> Outcome:
    if request.unsupported:
        return Outcome((_left_out(request, request.unsupported),))
    passed: list[BuiltImage] = []
    refusals: _Refusals = []
    for candidate in request.candidates:
        try:
            result = build_image(request, candidate, cell, tools, front_ends)
        except CompileError as error:
            # Passing over this config would make the wheel depend on how busy the machine was.
            return Outcome(failure=f"{request.label} did not compile for {cell.arch}{_at(candidate)}: {error}.")
        except RefusedError as refused:
            _log.debug("%s on %s%s: it %s", request.label, cell, _at(candidate), refused.reason)
            refusals.append((candidate, refused))
            continue
        passed.append(result)
        if not request.all_configs and (result.is_lean or result.variant.tuned_for):
            return _finish(request, cell, [result])
    if passed:
        passed.sort(key=lambda image: 0 if image.is_lean else image.variant.spills)
        return _finish(request, cell, passed if request.all_configs else passed[:1])
    problem = _explain(refusals, cell)
    if request.optional:
        return Outcome((_left_out(request, f"it {problem}"),), warnings=(f"{request.label} is left out: it {problem}",))
    change = "Change the kernel" if refusals[-1][1].shared is None else "Add a smaller config"
    return Outcome(failure=f"{request.label} {problem} {change}, or {request.way_out}.")


def _finish(request: Request, cell: Cell, images: list[BuiltImage]) -> Outcome:
    best, warnings = images[0].variant, []
    if not images[0].is_lean:
        warnings.append(
            f"{best.label} spills {best.spills} bytes per thread on {cell.arch} ({show_values(best.config)}), and "
            "may be slow. Add a smaller config, or more warps."
        )
    if images[0].wants_tensor_cores and not best.tensor_cores:
        cause = f"it {images[0].passed_over or 'multiplies a type that Triton has none for on this arch'}"
        warnings.append(f"{best.label} uses multiply-adds and no tensor cores on {cell.arch}: {cause}.")
    files = {name: data for image in images for name, data in image.files.items()}
    tritons = frozenset(triton for image in images for triton in image.tritons)
    return Outcome(tuple(image.variant for image in images), files, tuple(warnings), tritons=tritons)


def _explain(refusals: _Refusals, cell: Cell) -> str:
    if all(refused.shared is not None for _, refused in refusals):
        candidate, smallest = min(refusals, key=lambda pair: pair[1].shared or 0)
        config = show_values(candidate.config) or "the default"
        return f"does not fit {cell.arch}: its smallest config ({config}) {smallest.reason}."
    firsts = {refused.reason: candidate for candidate, refused in reversed(refusals)}
    lines = [f"{_at(candidate)}, it {reason}.".lstrip(", ") for reason, candidate in reversed(firsts.items())]
    return f"cannot be built for {cell.arch}: " + "\n    ".join(lines[:3])


def _at(candidate: Candidate) -> str:
    return f" with ({show_values(candidate.config)})" if candidate.config else ""


def _left_out(request: Request, reason: str) -> LeftOut:
    return LeftOut(request.kernel, request.label, request.signature, request.constants, reason)
