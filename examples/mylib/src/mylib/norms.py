import torch
import triton
import triton.language as tl


@triton.jit
def rms_norm_kernel(x, out, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, columns < width, 0.0).to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + 1e-6), columns < width)


def rms_norm(x):
    x = x.contiguous()
    out = torch.empty_like(x)
    rows, width = x.shape
    rms_norm_kernel[(rows,)](x, out, width, BLOCK=triton.next_power_of_2(width))
    return out
