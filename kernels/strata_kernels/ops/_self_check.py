"""The cases of `strata-kernels check`: each op on fresh random inputs, against its float64 reference."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from strata_kernels import ops
from strata_kernels.ops import _wheel
from strata_kernels.ops._attention import reference as attention
from strata_kernels.ops._conv2d import reference as conv2d
from strata_kernels.ops._dequantize.formats import FORMATS
from strata_kernels.ops._group_norm import reference as group_norm
from strata_kernels.ops._int8_linear import reference as int8
from strata_kernels.ops._linear import reference as linear
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant
from strata_kernels.ops._rms_norm import reference as rms_norm
from strata_kernels.ops._timing import gpu_seconds

# Rounding x to 8 bits costs about 0.55% on normally distributed values.
_QUANT_MATVEC_LIMIT = 0.01


class Case(NamedTuple):
    op: str
    name: str
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]  # on the CPU, where the reference runs: it must not depend on the GPU under test
    options: dict[str, Any]
    is_of_gradients: bool = False


class Result(NamedTuple):
    op: str
    case: str
    dtype: str
    error: float | None  # the norm of the difference over that of the reference
    limit: float
    microseconds: float | None
    problem: str | None


def run_cases(device: torch.device) -> Iterator[Result]:
    for dtype in _wheel.TYPE_NAMES:
        for case in _cases(dtype):
            yield _run(case, dtype, device)


def _cases(dtype: torch.dtype) -> Iterator[Case]:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to(dtype)

    for rows, columns in ((2048, 4096), (37, 1001)):
        arguments: tuple[Any, ...] = randn(rows, columns), (columns,), randn(columns), 1e-6
        yield Case("rms_norm", f"{rows} x {columns}", rms_norm.rms_norm, arguments, {})
    for rows, columns, depth in ((1, 4096, 2048), (2048, 2048, 1024), (77, 333, 1001)):
        arguments = randn(rows, depth), randn(columns, depth), randn(columns)
        yield Case("linear", f"{rows} x {columns} x {depth}", linear.linear, arguments, {})
    for rows, columns, depth in ((1, 4096, 2048), (333, 1001, 1040)):
        arguments = randn(rows, depth), *nvfp4.random_weight(columns, depth), 1e-3, randn(columns)
        yield Case("nvfp4_linear", f"{rows} x {columns} x {depth}", nvfp4.nvfp4_linear, arguments, {})
    for rows, columns, depth in ((1, 4096, 2048), (1024, 2048, 1024), (77, 333, 1001)):
        arguments = randn(rows, depth), *int8.random_weight(columns, depth), randn(columns)
        yield Case("int8_linear", f"{rows} x {columns} x {depth}", int8.int8_linear, arguments, {})
    for name in FORMATS:
        weight = quant.random_weight(333, 2816, name)
        yield Case("dequantize", name, lambda rows, name, _: quant.dequantize(rows, name), (weight, name, dtype), {})
        for op, rows in (("quant_matvec", 1), ("quant_matvec", 7), ("quant_linear", 77)):
            yield Case(op, f"{name} {rows} x 333 x 2816", quant.quant_matvec, (randn(rows, 2816), weight, name), {})
    sizes = (700, 777, 64), (1024, 1024, 128), (400, 333, 256), (1, 4099, 128), (3, 1000, 512), (300, 300, 512)
    for queries, keys, dim in sizes:
        arguments = randn(1, 8, queries, dim), randn(1, 2, keys, dim), randn(1, 2, keys, dim)
        yield Case("attention", f"{queries} x {keys} x {dim}", attention.attention, arguments, {"causal": True})
    lengths = torch.tensor([500, 333], dtype=torch.int32)
    arguments = randn(2, 8, 300, 80), randn(2, 2, 500, 80), randn(2, 2, 500, 80)
    ragged = {"causal": True, "key_lengths": lengths, "left_padding": lengths // 7, "window": 200}
    yield Case("attention", "300 x 500 x 80, padded, in a window", attention.attention, arguments, ragged)
    offsets = torch.tensor([0, 300, 300, 333], dtype=torch.int32)
    for dim in (40, 128, 256):
        arguments = randn(333, 4, dim), randn(333, 2, dim), randn(333, 2, dim), offsets, offsets, 300, 300
        case = Case("packed_attention", f"333 x {dim}", attention.packed_attention, arguments, {"causal": True})
        yield case
        yield case._replace(name=f"{case.name}, gradients", is_of_gradients=True)
    table = torch.randperm(64, dtype=torch.int32).view(2, 32)
    arguments = randn(2, 8, 1, 128), randn(64, 16, 2, 128), randn(64, 16, 2, 128), table, lengths
    yield Case("paged_attention", "1 x 500 x 128", attention.paged_attention, arguments, {})
    for depth, channels, size, stride in ((128, 256, 3, 1), (64, 32, 1, 1), (4, 35, 3, 2)):
        x = randn(1, 99, 101, depth).movedim(3, 1)
        weight = randn(channels, size, size, depth).movedim(3, 1)
        name = f"{size} x {size}, {depth} to {channels}, stride {stride}"
        yield Case("conv2d", name, conv2d.conv2d, (x, weight, randn(channels), stride, size // 2), {})
    for channels, silu in ((128, True), (40, False)):
        arguments = randn(2, 99, 101, channels).movedim(3, 1), 8, randn(channels), randn(channels)
        yield Case("group_norm", f"{channels} x 99 x 101", group_norm.group_norm, arguments, {"silu": silu})


def _run(case: Case, dtype: torch.dtype, device: torch.device) -> Result:
    limit = _QUANT_MATVEC_LIMIT if case.op == "quant_matvec" else torch.finfo(dtype).eps
    result = Result(case.op, case.name, _wheel.TYPE_NAMES[dtype], None, limit, None, None)
    reference, op = case.reference, getattr(ops, case.op)
    if case.is_of_gradients:
        reference, op = (functools.partial(_gradients, each) for each in (reference, op))
    want = reference(*case.arguments, **case.options)
    want = want[0] if isinstance(want, tuple) else want
    try:
        options = {name: _moved(value, device) for name, value in case.options.items()}
        call = functools.partial(op, *(_moved(item, device) for item in case.arguments), **options)
        # The allocator hands this poisoned block to the op next, so an element that it skips stays NaN.
        torch.full(want.shape, math.nan, dtype=dtype).to(device)
        error = float((call().cpu().double() - want).norm() / want.double().norm())
        if not math.isfinite(error):
            return result._replace(problem="the result is not finite")
        problem = None if error <= limit else "the error is above the limit"
        return result._replace(error=error, microseconds=gpu_seconds([call] * 5, repeats=3) * 1e6, problem=problem)
    except RuntimeError as failure:  # ours, and torch's for a fault on the GPU
        return result._replace(problem=" ".join(str(failure).split()))


def _gradients(function: Callable[..., Any], *arguments: Any, **options: Any) -> torch.Tensor:
    """Those of q, k and v, as one vector. q also serves as the result's gradient."""
    leaves = [each.detach().requires_grad_() for each in arguments[:3]]
    result = function(*leaves, *arguments[3:], **options)
    result = result[0] if isinstance(result, tuple) else result
    return torch.cat([each.flatten() for each in torch.autograd.grad(result, leaves, arguments[0].to(result.dtype))])


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value
