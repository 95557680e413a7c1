"""Launches the backward pass of attention."""

from typing import Any

import torch

from strata_kernels.format.entries import Variant
from strata_kernels.ops import _wheel
from strata_kernels.ops._attention.pattern import (
    RUN,
    Pattern,
    aligned,
    count_sequences,
    extras_of,
    key_span,
    query_span,
    reach_of,
    scale_of,
    with_strides,
)
from strata_kernels.ops._attention.planning import section_size
from strata_kernels.ops._repeating import empty, launch
from strata_kernels.ops._rows import divide_up
from strata_kernels.ops._torch_op import TorchOp
from strata_kernels.ops._wheel import Config

_HEAD_DIMS = (64, 128, 512)  # those that are built. The last is computed in slices, as many as the true one needs
_SIDES = "queries", "keys"  # in this order, since the second needs the masses that the first finds


def _launch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    result: torch.Tensor,
    logs: torch.Tensor,
    result_grad: torch.Tensor,
    logs_grad: torch.Tensor | None,
    q_grad: torch.Tensor,
    k_grad: torch.Tensor,
    v_grad: torch.Tensor,
    pattern: Pattern,
    config: Config | None,
) -> None:
    """The tensors are (batch, heads, length, dim). Rows that are in no sequence are not written."""
    device = q.device
    batch, heads, _, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    sequences = count_sequences(pattern, q)
    behind, ahead = reach_of(pattern)
    inputs = [aligned(each) for each in (q, k, v, result_grad)]
    facts = _prepare(aligned(result), inputs[3], logs, logs_grad)
    spans = query_span(pattern, q), key_span(pattern, keys, device)
    extras = extras_of(pattern, q, keys)

    def compute(variant: Variant, tensors: list[torch.Tensor], factors: list[torch.Tensor]) -> None:
        is_of_keys = variant.constants["OF"] == "keys"
        targets = (k_grad, v_grad) if is_of_keys else (q_grad, q_grad)
        all_heads = sequences * (kv_heads if is_of_keys else heads)
        tiles = divide_up(spans[is_of_keys][-1], variant.config["BM"])
        slices = divide_up(dim, variant.config.get("BO") or dim)
        if not all_heads * tiles:
            return
        section = section_size(all_heads, tiles * slices, device) if ahead == 0 else 1
        sizes = sequences, int(sequences != batch), kv_heads, heads // kv_heads, dim // RUN, behind, ahead, section
        of_q, of_k, of_v, of_gradient = factors
        arguments = *map(with_strides, (*tensors, *targets)), facts, (of_q, of_gradient), (of_k, of_v), *spans
        grid = (all_heads * tiles * slices,)
        launch(variant.kernel, grid, *arguments, extras, sizes, scale_of(pattern, q), **variant.constants)

    built = next(each for each in _HEAD_DIMS if each >= dim)
    variants = [_wheel.variants("attention_gradients", q.dtype, device, OF=side, HEAD_DIM=built)[0] for side in _SIDES]
    no_factors = [_wheel.null(torch.float32, device)] * len(inputs)
    if q.dtype == torch.bfloat16 and variants[0].config["DOT"] == "fp16":
        staged, factors = map(list, zip(*map(_stage, inputs), strict=True))
        for variant, side in zip(variants, _SIDES, strict=True):
            compute(variant, staged, factors)
            compute(_wheel.variants("attention_repair", q.dtype, device, OF=side)[0], inputs, no_factors)
    else:
        for variant in variants:
            compute(variant, inputs, no_factors)


def _prepare(
    result: torch.Tensor, gradient: torch.Tensor, logs: torch.Tensor, logs_grad: torch.Tensor | None
) -> tuple[torch.Tensor, ...]:
    """Each query's base and delta, and room for the inverse of its mass."""
    bases, deltas, inverse_masses = empty(logs, (3, *logs.shape))
    given = _wheel.null(torch.float32, logs.device) if logs_grad is None else logs_grad.contiguous()
    tensors = with_strides(result), with_strides(gradient), logs.contiguous(), given, bases, deltas
    _launch_over_rows("attention_prepare", result, tensors, int(logs_grad is not None))
    return bases, deltas, inverse_masses


def _stage(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The staged rows are fp16. They keep the label bf16, which is their type in the kernel's signature."""
    staged = empty(tensor, tensor.shape)
    factors = empty(tensor, tensor.shape[:3], torch.float32)
    _launch_over_rows("attention_stage", tensor, (with_strides(tensor), staged, factors))
    return staged, factors


def _launch_over_rows(kernel: str, like: torch.Tensor, tensors: tuple[Any, ...], *rest: int) -> None:
    _, heads, length, dim = like.shape
    if count := like.shape[:3].numel():
        launch(kernel, lambda meta: (divide_up(count, meta["BM"]),), *tensors, count, heads, length, dim // RUN, *rest)


BACKWARD = TorchOp("attention_backward", _launch)
