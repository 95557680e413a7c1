"""What `linear` and `nvfp4_linear` share: the choice of tile, and the staging of bf16 for fp16 tensor cores."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.ops import _wheel
from strata_kernels.ops._checks import check_apart
from strata_kernels.ops._rows import divide_up, matrix_pairs
from strata_kernels.ops._wheel import Config

# The kernel's arguments, for one matrix: from x, its rows' shifts and out.
Arguments = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[Any, ...]]

_ALIGNMENT = 16


def choose_variant(
    kernel: str, x: torch.Tensor, columns: int, config: Config | None, others: tuple[Variant, ...] = ()
) -> Variant:
    """The tile for this many rows and columns: the largest that still gives most SMs work.

    A config may force any of the kernel's tiles, or one of `others`.
    """
    dtype, device, rows = x.dtype, x.device, x.shape[:-1].numel()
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
    return (
        _wheel.with_config(chosen + large + medium + small + single + others, config, device) if config else chosen[0]
    )


@functools.cache
def _by_batch(kernel: str, dtype: torch.dtype, device: torch.device) -> list[tuple[Variant, ...]]:
    required = [_wheel.variants(kernel, dtype, device, BATCH=size) for size in ("small", "medium", "large")]
    return [_wheel.built(kernel, dtype, device, BATCH="single"), *required]


def workspace_size(variant: Variant, x: torch.Tensor, *, minimum: bool = False) -> int:
    rows: int = x.shape[:-1].numel()
    if minimum:
        rows = min(rows, variant.config["BM"])
    return rows * _row_bytes(x) if _is_staged(variant, x) else 0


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
    if workspace is None:
        return
    if not workspace.is_contiguous() or workspace.data_ptr() % _ALIGNMENT:
        raise LaunchError(f"{op}: workspace must be contiguous and start at a multiple of {_ALIGNMENT} bytes.")
    if workspace.nbytes < (least := workspace_size(variant, x, minimum=True)):
        raise LaunchError(
            f"{op}: workspace has {workspace.nbytes} bytes, and one tile of rows needs {least}. "
            f"ops.{op}_workspace_size tells the size."
        )
    check_apart(op, "workspace", workspace, x=x, out=out, **inputs)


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
    launcher = _wheel.cache().kernel(variant.kernel)
    settings = {"BATCH": variant.constants["BATCH"]} | ({"config": dict(config)} if config else {})
    if _is_staged(variant, x):
        if workspace is None:
            workspace = x.new_empty(workspace_size(variant, x), dtype=torch.uint8)
        parts = [chunk for pair in matrix_pairs(x, out) for chunk in _chunks(*pair, workspace, variant.config["BM"])]
    else:
        no_shifts = _wheel.null(torch.int32, x.device)
        parts = [(None, rows, no_shifts, result) for rows, result in matrix_pairs(x, out)]
    if config:
        # A tile that is built only for aligned tensors is refused now, before the first part is launched.
        for _, *tensors in parts:
            launcher.select(*arguments(*tensors), **settings)
    for source, rows, shifts, result in parts:
        if source is not None:
            stage = _wheel.cache().kernel("stage_rows")[(len(source),)]
            stage(source, rows, shifts, source.shape[1], *source.stride(), rows.stride(0))
        launcher[_grid](*arguments(rows, shifts, result), **settings)


def count_tiles(rows: int, columns: int, tile: Config) -> int:
    return divide_up(rows, tile["BM"]) * divide_up(columns, tile["BN"])


def _grid(launch: Config) -> tuple[int]:
    return (count_tiles(launch["M"], launch["N"], launch),)


def _is_staged(variant: Variant, x: torch.Tensor) -> bool:
    return bool(x.dtype == torch.bfloat16 and variant.config.get("DOT") == "fp16")


def _staged_stride(x: torch.Tensor) -> int:
    return divide_up(x.shape[-1], _ALIGNMENT) * _ALIGNMENT


def _row_bytes(x: torch.Tensor) -> int:
    """A row as fp16, padded to keep the next aligned, and its int32 shift."""
    return 2 * _staged_stride(x) + 4


def _chunks(x: torch.Tensor, out: torch.Tensor, workspace: torch.Tensor, tile_rows: int) -> list[tuple[Any, ...]]:
    """(x, its staged copy, its shifts, out) for the fewest equal runs of whole tiles that the workspace holds."""
    rows, stride = len(x), _staged_stride(x)
    capacity = workspace.nbytes // _row_bytes(x)
    size = rows
    if capacity < rows:
        tiles = divide_up(rows, tile_rows)
        size = divide_up(tiles, divide_up(tiles, capacity // tile_rows)) * tile_rows
    memory = workspace.view(-1).view(torch.uint8)
    # The staged rows are fp16. They keep the label bf16 because that is the type in the kernel's signature.
    staged = memory[: size * stride * 2].view(torch.bfloat16).view(size, stride)
    shifts = memory[size * stride * 2 : size * _row_bytes(x)].view(torch.int32)
    return [
        (source, staged[: len(source), : x.shape[1]], shifts, result)
        for source, result in zip(x.split(size), out.split(size), strict=True)
    ]
