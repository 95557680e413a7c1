import triton
import triton.language as tl


@triton.jit
def fill(out, n, BEYOND: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, 7.0, at < n + BEYOND)
