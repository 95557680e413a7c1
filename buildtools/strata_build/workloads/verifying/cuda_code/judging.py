"""Judges one of a workload's results from the wheel, beside two from the machine's own compiles."""

from typing import Any

import torch

from strata_build.workloads.verifying.comparison import SPREAD_FACTOR, WIDEST_SPREAD
from strata_build.workloads.verifying.findings import Result, RunFinding
from strata_build.workloads.verifying.measuring import Gap, Output, measure
from strata_build.workloads.verifying.tolerance import Tolerance, for_other_compiler
from strata_build.workloads.verifying.views import View

_REFERENCE = "this machine's own compile"
_NARROW = (torch.bfloat16, torch.float16, torch.float32)


def judge(name: str, ours: Any, first: Any, second: Any) -> RunFinding:
    """`first` and `second` are None where that run had no such result."""
    if first is None and second is None:
        return RunFinding("differs", f"{name} has no counterpart with {_REFERENCE}.")
    if _form(first) != _form(second):
        return RunFinding("skipped", "some results take another form in each run, whoever compiles")
    if _form(ours) != _form(first):
        return RunFinding("differs", f"{name} is {_form(ours)}, and {_form(first)} with {_REFERENCE}.")
    ours, first, second = (torch.view_as_real(each) if each.is_complex() else each for each in (ours, first, second))
    if _gap(name, second, first, Tolerance(WIDEST_SPREAD / SPREAD_FACTOR, own_scales=False)).problem:
        return RunFinding("skipped", "some results differ from run to run, whoever compiles. Seed the workload")
    if not _gap(name, ours, first, Tolerance()).problem:
        return RunFinding("identical")
    spread = SPREAD_FACTOR * _gap(name, second, first, Tolerance()).fraction
    gap = _gap(name, ours, first, for_other_compiler(_step_of(first), spread))
    result: Result = "differs" if gap.problem else "close"
    return RunFinding(result, gap.problem or "", difference=gap.fraction, allowed=gap.allowed)


def _form(tensor: Any) -> str:
    return "absent" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _gap(name: str, ours: Any, theirs: Any, tolerance: Tolerance) -> Gap:
    view = View(name, ours.dtype, tuple(ours.shape), ours.stride(), 0)
    left, right = (view.within(each.reshape(-1).view(torch.uint8)) for each in (ours, theirs))
    return measure(Output(view, left, right, ~right), tolerance, reference=_REFERENCE)


def _step_of(tensor: Any) -> float:
    """Of the narrowest type that holds it, since a program often widens a result to look at it."""
    if not tensor.is_floating_point():
        return 0.0
    wide = tensor.double().nan_to_num(0.0, 0.0, 0.0)
    holding = [kind for kind in _NARROW if wide.numel() >= 8 and wide.to(kind).double().equal(wide)]
    return float(max(torch.finfo(kind).eps for kind in (tensor.dtype, *holding[:1])))
