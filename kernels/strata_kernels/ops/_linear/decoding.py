"""Room for a packed weight that is decoded before a product, some rows at a time.

With many tokens that is quicker than decoding inside the product, where each tile of tokens would do it again.
"""

from collections.abc import Iterator

import torch

from strata_kernels.ops._rows import as_bytes

_FEWEST_ROWS = 256  # the widest tile
_MOST_BYTES = 2**26


def lines_at_once(line_bytes: int) -> int:
    """How many rows or columns to decode together. They are whole tiles, and whole blocks of any format."""
    return max(_MOST_BYTES // max(line_bytes, 1) // _FEWEST_ROWS, 1) * _FEWEST_ROWS


def decoded_size(x: torch.Tensor, weight_rows: int, *, minimum: bool = False) -> int:
    row_bytes: int = x.shape[-1] * x.itemsize
    return min(weight_rows, _FEWEST_ROWS if minimum else lines_at_once(row_bytes)) * row_bytes


def decoded_parts(x: torch.Tensor, weight_rows: int, room: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Runs of the weight's rows, each with a matrix of x's type to decode it into."""
    row_bytes = x.shape[-1] * x.itemsize
    size = min(room.nbytes, decoded_size(x, weight_rows))
    step = weight_rows if size >= weight_rows * row_bytes else size // row_bytes // _FEWEST_ROWS * _FEWEST_ROWS
    for first in range(0, weight_rows, step):
        rows = min(step, weight_rows - first)
        yield slice(first, first + rows), as_bytes(room)[: rows * row_bytes].view(x.dtype).view(rows, x.shape[-1])
