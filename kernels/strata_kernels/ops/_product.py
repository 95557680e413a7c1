"""What the matrix products share: the call, the choice of tile, and the staging of x in the type that they multiply."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import descriptor_rank
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import ALIGNMENT, check_apart, check_form, check_out, check_workspace
from strata_kernels.ops._repeating import empty, launch
from strata_kernels.ops._rows import as_bytes, as_matrix, divide_up, is_describable, matrix_pairs
from strata_kernels.ops._torch_op import TorchOp
from strata_kernels.ops._wheel import Config
from strata_kernels.runtime.descriptors import Descriptor

# TMA's tiles are the largest, so less work than this would leave SMs idle.
_TMA_MIN_PRODUCTS = 2**36


class Part(NamedTuple):
    """What one launch of a product kernel works on."""

    source: torch.Tensor  # rows of x
    rows: torch.Tensor  # those as the kernel multiplies them, which is `source` itself unless they are staged
    facts: torch.Tensor  # what staging noted of each row, in float32
    out: torch.Tensor


Arguments = Callable[[Part], tuple[Any, ...]]


class _Staging(NamedTuple):
    """A kernel that rewrites each row of x, and notes some facts about it, such as its scale."""

    kernel: str
    values: torch.dtype
    facts: int


# The staged rows are fp16. They keep the label bf16 because that is the type in the kernel's signature.
_TO_FP16 = _Staging("stage_rows", torch.bfloat16, 3)
_TO_INT8 = _Staging("quantize_rows", torch.int8, 1)


def call(
    op: TorchOp,
    x: torch.Tensor,
    weights: tuple[Any, ...],
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    *workspace: torch.Tensor | None,
    config: Config | None = None,
) -> torch.Tensor:
    """The arguments are in the order of the op's schema. `weights` is the weight, and then what decodes it."""
    shape = (*x.shape[:-1], weights[0].shape[0])
    check_form(op.name, "bias", bias, x.dtype, shape[-1:])
    if out is None:
        out = empty(x, shape)
        op(as_matrix(x), *weights, bias, as_matrix(out), *workspace, config=config)
    else:
        check_out(op.name, out, x.dtype, shape)
        op(x, *weights, bias, out, *workspace, config=config)
    return out


def with_tma(
    kernel: str, x: torch.Tensor, weight: torch.Tensor, config: Config | None, *described: torch.Tensor
) -> tuple[Variant, ...]:
    """The kernel's variants for TMA, if the arch has any and the product is worth them or has a forced config."""
    is_huge = x.numel() * len(weight) >= _TMA_MIN_PRODUCTS and min(x.shape[:-1].numel(), len(weight)) >= 256
    # Rows of whole 16-byte units, so that TMA's last store ends where the row does.
    is_wanted = (config or is_huge) and len(weight) % 8 == 0 and all(map(is_describable, described))
    return _wheel.built(f"{kernel}_tma", x.dtype, x.device) if is_wanted else ()


def uses_tma(variant: Variant) -> bool:
    return descriptor_rank(variant.signature["x"]) > 0


def tma_arguments(
    weight: torch.Tensor, bias: torch.Tensor | None, scales: torch.Tensor | None = None, fixed_scale: float = 1.0
) -> Arguments:
    def arguments(part: Part) -> tuple[Any, ...]:
        _, rows, factors, result = part
        biases, bias_step = _wheel.optional(bias, result.dtype, result.device)
        columns, scale_step = _wheel.optional(scales, torch.float32, result.device)
        tensors = Descriptor(rows), Descriptor(weight), factors, columns, biases, Descriptor(result)
        return *tensors, len(rows), *weight.shape, scale_step, bias_step, fixed_scale

    return arguments


def choose_variant(
    kernel: str, x: torch.Tensor, columns: int, config: Config | None, others: tuple[Variant, ...] = ()
) -> Variant:
    """The tile for this many rows and columns: the largest that still gives most SMs work.

    One of `others` comes before it. A config may force any of them.
    """
    if others and not config:
        return others[0]
    dtype = x.dtype
    device = x.device
    rows = x.shape[:-1].numel()
    single, small, medium, large = _by_batch(kernel, dtype, device)
    tile = large[0].config
    if rows == 1 and single:
        chosen = single
    elif rows <= min(16, 8 * small[0].config["BM"]):
        chosen = small
    elif 2 * rows > tile["BM"] and 2 * count_tiles(rows, columns, tile) > _wheel.sm_count(device):
        chosen = large
    else:
        chosen = medium
    return _wheel.with_config(chosen + large + medium + small + single + others, config, device)


@functools.cache
def _by_batch(kernel: str, dtype: torch.dtype, device: torch.device) -> list[tuple[Variant, ...]]:
    required = [_wheel.variants(kernel, dtype, device, BATCH=size) for size in ("small", "medium", "large")]
    return [_wheel.built(kernel, dtype, device, BATCH="single"), *required]


def workspace_size(variant: Variant, x: torch.Tensor, *, minimum: bool = False) -> int:
    rows: int = x.shape[:-1].numel()
    if minimum:
        rows = min(rows, variant.config["BM"])
    staging = _staging(variant, x)
    return rows * _row_bytes(staging, x) if staging else 0


def check_memory(
    op: str,
    variant: Variant,
    x: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    **inputs: torch.Tensor | None,
) -> None:
    """The workspace will do, and nothing that is written overlaps anything else."""
    check_apart(op, "out", out, x=x, **inputs)
    check_workspace(op, workspace, workspace_size(variant, x, minimum=True), x=x, out=out, **inputs)


def multiply(
    variant: Variant,
    x: torch.Tensor,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
    config: Config | None,
    arguments: Arguments,
) -> None:
    """Launch a product kernel over all of x."""
    if not out.numel():
        return
    keywords = _wheel.launch_keywords({"BATCH": variant.constants["BATCH"]}, config)
    has_tma = uses_tma(variant)
    if staging := _staging(variant, x):
        if workspace is None:
            workspace = empty(x, (workspace_size(variant, x),), torch.uint8)
        tile_rows = variant.config["BM"]
        parts = [chunk for pair in matrix_pairs(x, out) for chunk in _chunks(*pair, staging, workspace, tile_rows)]
    else:
        no_facts = _wheel.null(torch.float32, x.device)
        parts = [Part(rows, rows, no_facts, result) for rows, result in matrix_pairs(x, out)]
    if config:
        # A tile that is built only for aligned tensors is refused now, before the first part is launched.
        for part in parts:
            _wheel.cache().kernel(variant.kernel).select(*arguments(part), **keywords)
    most_programs = _wheel.sm_count(x.device) if has_tma else 2**31

    def grid(values: Config) -> tuple[int]:
        return (min(count_tiles(values["M"], values["N"], values), most_programs),)

    for part in parts:
        if staging:
            sizes = part.source.shape[1], *part.source.stride(), part.rows.stride(0)
            launch(staging.kernel, (len(part.source),), part.source, part.rows, part.facts, *sizes)
        launch(variant.kernel, grid, *arguments(part), **keywords)


def count_tiles(rows: int, columns: int, tile: Config) -> int:
    return divide_up(rows, tile["BM"]) * divide_up(columns, tile["BN"])


def _staging(variant: Variant, x: torch.Tensor) -> _Staging | None:
    if "i8" in str(variant.signature["x"]):
        return _TO_INT8
    return _TO_FP16 if x.dtype == torch.bfloat16 and variant.config.get("DOT") == "fp16" else None


def _staged_stride(x: torch.Tensor) -> int:
    return divide_up(x.shape[-1], ALIGNMENT) * ALIGNMENT


def _row_bytes(staging: _Staging, x: torch.Tensor) -> int:
    """A staged row, padded to keep the next aligned, and its facts."""
    return int(staging.values.itemsize * _staged_stride(x) + staging.facts * torch.float32.itemsize)


def _chunks(
    x: torch.Tensor, out: torch.Tensor, staging: _Staging, workspace: torch.Tensor, tile_rows: int
) -> list[Part]:
    """The fewest equal runs of whole tiles that the workspace holds."""
    rows = len(x)
    stride = _staged_stride(x)
    row_bytes = _row_bytes(staging, x)
    capacity = workspace.nbytes // row_bytes
    size = rows
    if capacity < rows:
        tiles = divide_up(rows, tile_rows)
        size = divide_up(tiles, divide_up(tiles, capacity // tile_rows)) * tile_rows
    memory = as_bytes(workspace)
    boundary = size * stride * staging.values.itemsize
    staged = memory[:boundary].view(staging.values).view(size, stride)
    facts = memory[boundary : size * row_bytes].view(torch.float32)
    return [
        Part(source, staged[: len(source), : x.shape[1]], facts, result)
        for source, result in zip(x.split(size), out.split(size), strict=True)
    ]
