"""Keeps Python off an op's repeated calls.

The first call with some shapes, strides, dtypes and numbers is a rehearsal: the op runs all its checks, and its
allocations and launches are noted in a recipe. launcher/repeat.c then serves that call and each later one like it.

So an op allocates with `empty` and launches with `launch`, and reads of an address only its remainder by 16, whether
it equals another, and what `check_apart` does. If a launch gets any other tensor, such as a copy that torch made, the
call has no recipe and runs in Python each time.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from strata_kernels import _launcher
from strata_kernels.errors import UnsupportedError
from strata_kernels.format.signature import leaves
from strata_kernels.ops import _wheel
from strata_kernels.ops._rows import span
from strata_kernels.runtime.descriptors import Descriptor, ExpandingLaunch

_P = ParamSpec("_P")
_R = TypeVar("_R")
RECIPES: dict[bytes, "Recipe | None"] = {}


class _Step(NamedTuple):
    plan: _launcher.LaunchPlan
    grid: tuple[int, ...]
    frozen: bytes
    pointers: bytes  # for each pointer or tensor map: its place among the values, its tensor and its offset
    values: tuple[Any, ...]  # kept because `frozen` points into their tensor maps


class Recipe(NamedTuple):
    """It names a tensor by its number: first come those that were passed, then those that are allocated."""

    allocations: tuple[tuple[Callable[..., torch.Tensor], tuple[Any, ...]], ...]
    apart: bytes  # pairs of tensors. If one overlaps, Python judges the call
    steps: tuple[_Step, ...]
    result: int | tuple[int, ...]


class _UnrepeatableError(Exception):
    pass


class _Rehearsal:
    def __init__(self, arguments: Sequence[Any]) -> None:
        self.tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
        self.allocations: list[Any] = []
        self.apart = bytearray()
        self.steps: list[_Step] = []

    def locate(self, tensor: torch.Tensor) -> tuple[int, int]:
        """The tensor that it is a view of, and its offset there in bytes."""
        if (number := self._number(tensor)) is not None:
            return number, 0
        address = tensor.data_ptr()
        # Tensors that start together do so in every call with this key, so any of them will do.
        holders = {
            start: number
            for number, known in enumerate(self.tensors)
            if (start := known.data_ptr()) <= address < start + span(known)
        }
        if len(holders) != 1:
            raise _UnrepeatableError
        ((start, number),) = holders.items()
        return number, address - start

    def note_apart(self, left: torch.Tensor, right: torch.Tensor) -> None:
        if not (left.numel() and right.numel()):
            return
        pair = [self.locate(tensor)[0] for tensor in (left, right)]
        if max(pair) >= len(self.tensors) - len(self.allocations):
            return
        # A view may have been put down to a shorter tensor with the same start, so all of those are listed.
        lefts, rights = (self._starting_with(number) for number in pair)
        self.apart += bytes(number for one in lefts for other in rights for number in (one, other))

    def note_launch(self, kernel: Any, grid: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        plan = kernel.look_up(args, keywords)
        bound = kernel.bind(args, keywords)
        bases = (value.base for value in args if isinstance(value, Descriptor))
        if isinstance(plan, ExpandingLaunch):
            grid, args = plan.expanded(grid, bound)
            plan = plan.plan
        if not isinstance(plan, _launcher.LaunchPlan):
            raise _UnrepeatableError
        sizes = grid(plan.config() | bound) if callable(grid) else grid
        args = tuple(leaves(args))
        numbers = tuple(0 if isinstance(value, torch.Tensor) else value for value in args)
        pointers = b"".join(
            struct.pack("3q", index, *self.locate(value))
            for index, value in enumerate([next(bases) if isinstance(value, bytes) else value for value in args])
            if isinstance(value, torch.Tensor) and value.numel()
        )
        self.steps.append(_Step(plan, sizes, _launcher.freeze(numbers), pointers, numbers))

    def recipe(self, result: Any) -> Recipe:
        numbers: Any = tuple(map(self._number, result)) if isinstance(result, tuple) else self._number(result)
        if None in (numbers if isinstance(numbers, tuple) else [numbers]):
            raise _UnrepeatableError
        return Recipe(tuple(self.allocations), bytes(self.apart), tuple(self.steps), numbers)

    def _number(self, tensor: torch.Tensor) -> int | None:
        numbers = [number for number, known in enumerate(self.tensors) if known is tensor]
        return numbers[-1] if numbers else None

    def _starting_with(self, number: int) -> list[int]:
        start = self.tensors[number].data_ptr()
        return [each for each, known in enumerate(self.tensors) if known.data_ptr() == start]


_rehearsal: ContextVar[_Rehearsal | None] = ContextVar("rehearsal", default=None)


def repeated(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`function` returns a tensor that it was passed or that `empty` gave it, or a tuple of those."""

    def rehearse(args: Any, kwargs: Any) -> Recipe | None:
        rehearsal = _Rehearsal([*args, *kwargs.values()])
        token = _rehearsal.set(rehearsal)
        try:
            return rehearsal.recipe(function(*args, **kwargs))
        except _UnrepeatableError:
            return None
        finally:
            _rehearsal.reset(token)

    repeat = _launcher.repeater(rehearse, RECIPES, (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled)
    is_compiled = torch.compiler.is_dynamo_compiling
    is_jit_traced = getattr(torch._C, "_is_tracing", bool)  # torch is removing TorchScript

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if is_compiled():
            return function(*args, **kwargs)
        if is_jit_traced():
            raise UnsupportedError(
                f"torch.jit.trace cannot record strata_kernels.ops.{function.__name__}. "
                "Use torch.export or torch.compile."
            )
        # A recipe bypasses torch's dispatcher, so a tracer would take its result for a constant.
        is_watched = is_in_torch_dispatch_mode() or forward_ad._current_level >= 0
        result: _R | None = None if is_watched else repeat(args, kwargs)
        if result is None:
            result = function(*args, **kwargs)
        if kwargs.get("out") is not None:
            increment_version(result)  # autograd may have saved what it held before
        return result

    return call


def is_rehearsing() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _rehearsal.get() is not None


def never_repeat() -> None:
    """For a call that has an effect beside its launches. It ends a rehearsal at once."""
    if is_rehearsing():
        raise _UnrepeatableError


def empty(
    like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, strides: Sequence[int] | None = None
) -> torch.Tensor:
    dtype = dtype or like.dtype
    if strides is None:
        tensor = like.new_empty(shape, dtype=dtype)
    else:
        tensor = like.new_empty_strided(shape, strides, dtype=dtype)
    if not torch.compiler.is_dynamo_compiling() and (rehearsal := _rehearsal.get()):
        rehearsal.tensors.append(tensor)
        rehearsal.allocations.append((_allocator(like.device), (tuple(shape), tensor.stride(), dtype)))
    return tensor


def _allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Inductor's own takes a third of the time of torch's public ones. It allocates on the current GPU."""
    quick: Any = torch.cuda.is_initialized() and getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)

    def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if quick and torch._C._cuda_getDevice() == device.index:
            return quick(shape, strides, dtype)
        return _wheel.null(dtype, device).new_empty_strided(shape, strides)

    return quick if quick and torch.cuda.device_count() == 1 else allocate


def launch(name: str, grid: Any, *args: Any, **keywords: Any) -> None:
    """`args` are the kernel's tensors and numbers, and `keywords` its constants and options."""
    kernel = _wheel.cache().kernel(name)
    if rehearsal := _rehearsal.get():
        rehearsal.note_launch(kernel, grid, args, keywords)
    else:
        kernel[grid](*args, **keywords)


def keep_apart(left: torch.Tensor, right: torch.Tensor) -> None:
    if rehearsal := _rehearsal.get():
        rehearsal.note_apart(left, right)
