import triton
import triton.language as tl


@triton.jit
def twice(value):
    return value * 2


@triton.jit
def scale(x, N: tl.constexpr):
    at = x + tl.arange(0, N)
    tl.store(at, twice(tl.load(at)))


@triton.jit
def product(a, out, B: tl.constexpr):
    at = tl.arange(0, B)[:, None] * B + tl.arange(0, B)[None, :]
    tile = tl.load(a + at)
    tl.store(out + at, tl.dot(tile, tile))
