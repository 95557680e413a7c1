"""RMS normalization: out = x / sqrt(mean(x**2) + eps) * weight, in fp32."""

import triton
import triton.language as tl


@triton.jit
def _load(x_rows, x_step, columns, N, live):
    return tl.load(x_rows + columns * x_step, mask=live & (columns < N), other=0.0).to(tl.float32)


@triton.jit
def _store(out_rows, values, weight, w_step, has_weight, columns, N, live):
    gain = tl.load(weight + columns * w_step, mask=columns < N * has_weight, other=1.0).to(tl.float32)
    tl.store(out_rows + columns, (values * gain).to(out_rows.dtype.element_ty), mask=live & (columns < N))


@triton.jit
def rms_norm(
    x, weight, out, M, N, x_stride, x_step, w_step, out_stride, eps, has_weight, BN: tl.constexpr, BM: tl.constexpr
):
    """A program normalizes BM rows. Their first BN columns stay in registers; the rest is read again, from cache."""
    rows = (tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM))[:, None]
    columns = tl.arange(0, BN)[None, :]
    live = rows < M
    x_rows = x + rows * x_stride
    out_rows = out + rows * out_stride

    head = _load(x_rows, x_step, columns, N, live)
    squares = tl.sum(head * head, 1)
    for start in range(BN, N, BN):
        tail = _load(x_rows, x_step, start + columns, N, live)
        squares += tl.sum(tail * tail, 1)
    factor = tl.rsqrt(squares / N + eps)[:, None]

    _store(out_rows, head * factor, weight, w_step, has_weight, columns, N, live)
    for start in range(BN, N, BN):
        tail = _load(x_rows, x_step, start + columns, N, live)
        _store(out_rows, tail * factor, weight, w_step, has_weight, start + columns, N, live)
