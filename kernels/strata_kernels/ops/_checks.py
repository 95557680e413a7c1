"""What the ops refuse before any launch. Only `check_apart` and `check_workspace` read addresses,
so torch.compile can trace the rest.
"""

import math
from collections.abc import Sequence

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.ops import _wheel
from strata_kernels.ops._repeating import keep_apart
from strata_kernels.ops._rows import span

ALIGNMENT = 16


def check_tensors(op: str, **tensors: torch.Tensor | None) -> None:
    """The first is fp16 or bf16 and on a GPU, and the others are None or on the same one."""
    check_devices(op, **tensors)
    name, first = next(iter(tensors.items()))
    if first is not None and first.dtype not in (torch.float16, torch.bfloat16):
        raise LaunchError(f"{op}: {name} is {first.dtype}. Convert it to torch.float16 or torch.bfloat16.")


def check_devices(op: str, **tensors: torch.Tensor | None) -> None:
    first_name, first = next(iter(tensors.items()))
    if not isinstance(first, torch.Tensor):
        raise LaunchError(f"{op}: {first_name} is a {type(first).__name__}. Pass a torch tensor.")
    device = first.device
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor):
            raise LaunchError(f"{op}: {name} is a {type(tensor).__name__}. Pass a torch tensor.")
        if tensor.device != device:
            raise LaunchError(f"{op}: {first_name} is on {device} and {name} on {tensor.device}. Move them to one GPU.")
    if device.type != _wheel.DEVICE_TYPE:
        raise LaunchError(f"{op}: {first_name} is on {device}. Move it to a GPU.")


def check_form(op: str, name: str, tensor: torch.Tensor | None, dtype: torch.dtype, shape: Sequence[int]) -> None:
    if tensor is not None and (tensor.dtype != dtype or tensor.shape != shape):
        raise LaunchError(
            f"{op}: {name} is {tensor.dtype} of shape {tuple(tensor.shape)}. "
            f"It must be {dtype} of shape {tuple(shape)}."
        )


def check_out(op: str, out: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    check_form(op, "out", out, dtype, shape)
    if out.is_contiguous():
        return
    if out.shape[-1] > 1 and out.stride(-1) != 1:
        raise LaunchError(f"{op}: out has strides {out.stride()}. Its last stride must be 1.")
    for dim in range(out.dim()):
        # A step along one dimension must pass everything that the finer ones reach.
        finer = [other for other in range(out.dim()) if other != dim and out.stride(other) <= out.stride(dim)]
        if out.shape[dim] > 1 and out.stride(dim) <= sum((out.shape[other] - 1) * out.stride(other) for other in finer):
            raise LaunchError(f"{op}: out has strides {out.stride()}, so its rows overlap. Pass a contiguous tensor.")


def check_channels_last(op: str, name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> None:
    check_form(op, name, tensor, dtype, shape)
    if not tensor.movedim(1, -1).is_contiguous():
        raise LaunchError(
            f"{op}: {name} has strides {tensor.stride()}, and must be dense with its channels last. "
            f"Convert it once: {name}.to(memory_format=torch.channels_last)."
        )


def check_apart(op: str, name: str, written: torch.Tensor, **others: torch.Tensor | None) -> None:
    start = written.data_ptr()
    end = start + span(written)
    for other_name, other in others.items():
        if other is None:
            continue
        other_start = other.data_ptr()
        if max(start, other_start) < min(end, other_start + span(other)) and not _interleaved(written, other):
            raise LaunchError(
                f"{op}: {name} overlaps {other_name}, which is in use while {name} is written. "
                f"Give {name} memory of its own."
            )
        keep_apart(written, other)


def check_workspace(op: str, workspace: torch.Tensor | None, least: int, **others: torch.Tensor | None) -> None:
    if workspace is None:
        return
    if not workspace.is_contiguous() or workspace.data_ptr() % ALIGNMENT:
        raise LaunchError(f"{op}: workspace must be contiguous and start at a multiple of {ALIGNMENT} bytes.")
    if workspace.nbytes < least:
        raise LaunchError(
            f"{op}: workspace has {workspace.nbytes} bytes, and this call needs at least {least}. "
            f"ops.{op}_workspace_size tells the size."
        )
    check_apart(op, "workspace", workspace, **others)


def _interleaved(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether the two keep to different columns of one wider matrix."""
    if not left.dim() or not right.dim():
        return False
    period = math.gcd(*(stride * tensor.itemsize for tensor in (left, right) for stride in tensor.stride()[:-1]))
    if not period:
        return False
    left_width, right_width = (((t.shape[-1] - 1) * t.stride(-1) + 1) * t.itemsize for t in (left, right))
    return bool(left_width <= (right.data_ptr() - left.data_ptr()) % period <= period - right_width)
