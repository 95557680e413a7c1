import triton
import triton.language as tl


@triton.jit
def bend(x):
    return tl.abs(x) * 3
