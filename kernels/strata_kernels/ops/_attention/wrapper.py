"""Checks and launches `attention`."""

import math
from typing import Any, Literal, overload

import torch

from strata_kernels.errors import LaunchError, UnsupportedError
from strata_kernels.ops import _wheel
from strata_kernels.ops._attention.planning import ALIGNMENT, plan_for
from strata_kernels.ops._checks import check_form, check_tensors
from strata_kernels.ops._rows import is_describable
from strata_kernels.ops._torch_op import TorchOp, wants_gradient, without_gradient
from strata_kernels.ops._wheel import Config
from strata_kernels.runtime.launching.descriptors import Descriptor

HEAD_DIMS = (64, 128, 256, 512)

_LOG2_E = math.log2(math.e)
_MAX_ROW_STRIDE = 2**22  # offsets within a tile of keys are int32


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    config: Config | None = ...,
) -> torch.Tensor: ...
@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    config: Config | None = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    config: Config | None = None,
) -> Any:
    """softmax(q @ k.T * scale) @ v. q is (batch, heads, queries, dim); k and v are (batch, kv_heads, keys, dim).

    The causal mask is aligned bottom-right: the last query sees every key. `return_lse` adds each row's log-sum-exp,
    in float32. A row that sees no key gives zeros and +inf.
    """
    check_tensors("attention", q=q, k=k, v=v)
    _check_shapes(q, k, v)
    tracked = wants_gradient("attention", None, q, k, v)
    shape = q.shape
    out, lse = q.new_empty(shape), q.new_empty(shape[:3], dtype=torch.float32)
    _OP(q, k, v, out, lse, bool(causal), shape[3] ** -0.5 if scale is None else float(scale), config=config)
    if tracked:
        out, lse = without_gradient("attention", out, q, k, v), without_gradient("attention", lse, q, k, v)
    return (out, lse) if return_lse else out


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    if q.dim() != 4 or k.dim() != 4:
        raise LaunchError(
            f"attention: q has shape {tuple(q.shape)} and k {tuple(k.shape)}. "
            "Both must be (batch, heads, length, head dim)."
        )
    batch, heads, _, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    check_form("attention", "k", k, q.dtype, (batch, kv_heads, keys, dim))
    check_form("attention", "v", v, q.dtype, k.shape)
    if heads and (not kv_heads or heads % kv_heads):
        raise LaunchError(f"attention: q has {heads} heads, which must be a multiple of the {kv_heads} of k and v.")
    if dim not in HEAD_DIMS:
        raise UnsupportedError(
            f"attention: the head dim is {dim}, and those built are {HEAD_DIMS}. "
            "Pad q, k and v with zeros to one of them, and pass the scale of the true size."
        )


def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    causal: bool,
    scale: float,
    config: Config | None,
) -> None:
    problem = q.shape, k.shape, causal, q.dtype, q.device, tuple(config.items()) if config else ()
    plan = plan_for(*problem, allow_tma=True)
    if plan.kernel == "attention_tma" and not (is_describable(k) and is_describable(v)):
        plan = plan_for(*problem, allow_tma=False)
    if not plan.programs:
        return
    if scale < 0:
        q, scale = -q, -scale
    scale *= _LOG2_E
    cache, (q, q_strides) = _wheel.cache(), _aligned(q)
    launch = cache.kernel(plan.kernel)[(plan.programs,)]
    if plan.kernel == "attention_tma":
        launch(q, Descriptor(k), Descriptor(v), out, lse, *q_strides, *plan.sizes, scale, **plan.settings)
        return

    (k, k_strides), (v, v_strides) = _aligned(k), _aligned(v)
    numbers = *q_strides, *k_strides, *v_strides, *plan.sizes, plan.splits, plan.split_size, scale
    if plan.splits == 1:
        launch(q, k, v, out, lse, _wheel.null(torch.float32, q.device), *numbers, **plan.settings)
        return
    rows, dim = lse.numel(), q.shape[3]
    partial, partial_lse = lse.new_empty(rows * plan.splits * dim), lse.new_empty(rows * plan.splits)
    launch(q, k, v, out, partial_lse, partial, *numbers, **plan.settings)
    cache.kernel("attention_merge")[rows, plan.merge_slices](partial, partial_lse, out, lse, plan.splits, dim)


def _aligned(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, int, int]]:
    """The tensor and its first three strides; or a copy, if its rows are not dense and aligned."""
    batch, head, row, step = tensor.stride()
    if step == 1 and (tensor.data_ptr() | batch | head | row) % ALIGNMENT == 0 and row < _MAX_ROW_STRIDE:
        return tensor, (batch, head, row)
    copy = tensor.new_empty(tensor.shape).copy_(tensor)
    return copy, copy.stride()[:3]


_OP = TorchOp(
    "attention", "Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!) lse, bool causal, float scale", _launch
)
