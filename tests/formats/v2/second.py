import enum

import triton
import triton.language as tl

STEP = tl.constexpr(3)


class Way(enum.Enum):
    UP = 1


@triton.jit
def stepped(x):
    return x + STEP


@triton.jit
def product(left, right, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + at, stepped(tl.dot(tl.load(left + at), tl.load(right + at))))


@triton.jit
def by_enum(out, WAY: tl.constexpr):
    tl.store(out, WAY is not None)
