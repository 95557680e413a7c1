"""Fits a launch function into torch: one opaque step to torch.compile and other tracers, and to autograd.

Eager calls go straight to the function, because torch's dispatcher would cost more than the launch.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops._repeating import is_rehearsing, repeated
from strata_kernels.ops._wheel import Config

_LIBRARY = torch.library.Library("strata_kernels", "FRAGMENT")
_TYPES = {
    torch.Tensor: "Tensor",
    torch.Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    str: "str",
}
_WRITTEN = {"out": "Tensor(a!)", "workspace": "Tensor(b!)?", "lse": "Tensor(b!)?"}
_WRITTEN |= {"q_grad": "Tensor(a!)", "k_grad": "Tensor(b!)", "v_grad": "Tensor(c!)"}
_AUTOCAST_TYPES = torch.float16, torch.bfloat16, torch.float32
_Function = TypeVar("_Function", bound=Callable[..., Any])


class TorchOp:
    """`launch(*arguments, config)` fills the tensors that `_WRITTEN` names, and returns nothing.

    Its parameters' names and annotations make the op's schema, which users' exported programs hold. The last argument
    may be a named tuple, whose fields then stand in the schema. A new field needs a default, for those programs' sake.
    """

    def __init__(self, name: str, launch: Callable[..., None]) -> None:
        *parameters, _ = inspect.signature(launch).parameters.values()
        group = parameters.pop().annotation if hasattr(parameters[-1].annotation, "_fields") else None
        ungrouped = len(parameters)
        parameters += inspect.signature(group).parameters.values() if group else ()
        required = sum(each.default is each.empty for each in parameters)

        @repeated
        def with_text_config(*arguments: Any) -> tuple[()]:
            grouped = [group(*arguments[ungrouped:required], *arguments[required + 1 :])] if group else []
            launch(*arguments[:ungrouped], *grouped, ast.literal_eval(arguments[required]))
            return ()

        def from_graph(*arguments: Any) -> None:
            with_text_config(*arguments)

        declared = list(map(_declaration, parameters))
        declared.insert(required, "str config")
        _LIBRARY.define(f"{name}({', '.join(declared)}) -> ()", tags=(torch.Tag.needs_fixed_stride_order,))
        _LIBRARY.impl(name, from_graph, "CompositeExplicitAutograd")
        torch.library.register_fake(f"strata_kernels::{name}", lambda *arguments: None, lib=_LIBRARY)
        self.name = name
        self._launch = launch
        self._has_group = group is not None
        self._required = required
        self._registered = getattr(torch.ops.strata_kernels, name).default

    def __call__(self, *arguments: Any, config: Config | None = None) -> None:
        # Both flags are the whole process's, so another thread's tracer can set them during a rehearsal.
        if is_rehearsing() or not (torch.compiler.is_compiling() or is_in_torch_dispatch_mode()):
            self._launch(*arguments, config)
            return
        text = "{" + ", ".join([f"{name!r}: {value!r}" for name, value in config.items()]) + "}" if config else "None"
        flat = (*arguments[:-1], *arguments[-1]) if self._has_group else arguments
        with torch.no_grad():
            self._registered(*flat[: self._required], text, *flat[self._required :])


def _declaration(parameter: inspect.Parameter) -> str:
    default = "" if parameter.default is parameter.empty else f"={parameter.default}"
    return f"{_WRITTEN.get(parameter.name) or _TYPES[parameter.annotation]} {parameter.name}{default}"


def with_autocast(*tensors: Any) -> Any:
    """Under autocast, floats that are not all of one 16-bit type are converted to its type."""
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    floats = [each for each in tensors if isinstance(each, torch.Tensor) and each.dtype in _AUTOCAST_TYPES]
    if all([each.dtype == floats[0].dtype != torch.float32 for each in floats]):  # noqa: C419
        return tensors
    dtype = torch.get_autocast_dtype("cuda")
    return [
        each.to(dtype) if isinstance(each, torch.Tensor) and each.dtype in _AUTOCAST_TYPES else each for each in tensors
    ]


def once_differentiable(backward: _Function) -> _Function:
    """Without this, a gradient of the gradients would silently lack these kernels' part."""
    return cast(_Function, torch.autograd.function.once_differentiable(backward))


def apart(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The tensors among them and the rest, each with None in the others' places.

    Saved for the backward pass, a tensor is freed by checkpointing, and autograd notices a write to it.
    """
    tensors = [each if torch.is_tensor(each) else None for each in values]
    return tensors, [None if torch.is_tensor(each) else each for each in values]


def joined(tensors: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(tensors, others, strict=True)]


def wants_gradient(op: str, out: torch.Tensor | None, *inputs: torch.Tensor | None) -> bool:
    if forward_ad._current_level >= 0 and any(map(_has_tangent, (out, *inputs))):
        raise UnsupportedError(f"strata_kernels.ops.{op} has no forward-mode gradient. Use torch's own op for that.")
    if not torch.is_grad_enabled():
        return False
    wanted = any(tensor is not None and tensor.requires_grad for tensor in (out, *inputs))
    if wanted and out is not None:
        raise LaunchError(
            f"{op}: with out=, no argument may require a gradient. "
            "Leave out= away, or call it under torch.inference_mode() or torch.no_grad()."
        )
    return wanted


def _has_tangent(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def without_gradient(op: str, result: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
    """The result, tied to its inputs so that a backward pass raises. Untied, it would give wrong gradients."""
    # Views, because torch.compile refuses one tensor given twice.
    tracked = [tensor.view_as(tensor) for tensor in inputs if tensor is not None and tensor.requires_grad]
    return _InferenceOnly.apply(op, result, *tracked)


class _InferenceOnly(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, op: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.op = op
        context.shapes = [tensor.shape for tensor in inputs]
        # A copy, because autograd forbids changing in place what a function hands through.
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # torch.compile traces this with the forward pass, so the error comes from an op, when that really runs.
        refused = torch.ops.strata_kernels.refuse_gradient(gradient, context.op)
        return None, None, *[refused.expand(shape) for shape in context.shapes]


def _refuse_gradient(gradient: torch.Tensor, op: str) -> torch.Tensor:
    raise UnsupportedError(f"There is no gradient of strata_kernels.ops.{op}. Train with torch's own op.")


_LIBRARY.define("refuse_gradient(Tensor gradient, str op) -> Tensor")
_LIBRARY.impl("refuse_gradient", _refuse_gradient, "CompositeExplicitAutograd")
torch.library.register_fake(
    "strata_kernels::refuse_gradient", lambda gradient, op: gradient.new_empty(()), lib=_LIBRARY
)
