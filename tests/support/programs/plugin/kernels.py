import triton
import triton.language as tl


@triton.jit
def halve(x):
    return x / 2


@triton.jit
def apply_twice(data, FUNCTION: tl.constexpr):
    at = data + tl.arange(0, 16)
    tl.store(at, FUNCTION(FUNCTION(tl.load(at))))
