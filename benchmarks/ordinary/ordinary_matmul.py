"""A tiled product as people write it for a newer card."""

import triton
import triton.language as tl


@triton.jit
def matmul(x, weight, out, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, K, BK):
        inner = start + tl.arange(0, BK)
        left = tl.load(x + rows[:, None] * K + inner[None, :])
        right = tl.load(weight + columns[None, :] * K + inner[:, None])
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty))
