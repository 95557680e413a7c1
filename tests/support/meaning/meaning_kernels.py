"""Kernels whose meaning depends on more than their text, or on the release of Triton that reads them."""

import enum
from typing import NamedTuple

import meaning_options
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.core import _aggregate as aggregate


@triton.jit
def narrow_sums(out, bytes, tile):
    """Triton 3.2 would not widen either sum. The product is here because such kernels were once sent to it."""
    side = tl.arange(0, 16)
    square = tl.load(tile + side[:, None] * 16 + side[None, :])
    values = tl.load(bytes + tl.arange(0, 32))
    tl.store(out, tl.sum(values) * 100 + tl.sum(values > 0) + tl.sum(tl.dot(square, square)).to(tl.int32))


@triton.jit
def probes_a_module(out):
    tl.store(out, 41 if hasattr(meaning_options, "EXTRA") else 77)


DEPTH = 12


@triton.jit
def depth(levels: tl.constexpr = DEPTH):
    return levels


DEPTH = 99


@triton.jit
def early_default(out):
    tl.store(out, depth())


@triton.jit
def reinterprets(out, raw: tl.pointer_type(tl.float16)):
    tl.store(out, tl.load(raw).to(tl.int32))


@triton.jit
def null_pointer(out, absent: tl.pointer_type(tl.int32)):
    tl.store(out, 5 + absent.to(tl.int64).to(tl.int32))


@triton.jit
def widened(out, count: tl.int32):
    tl.store(out, (count * 65536 * 65536 > 0) + 20)


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Level(enum.IntEnum):
    LOW = 3


RIGHT = tl.constexpr(Side.RIGHT)


@triton.jit
def by_enum(out, SIDE: tl.constexpr, LEVEL: tl.constexpr):
    tl.store(out, (600 if SIDE == RIGHT else 700) + (1 if LEVEL == 3 else 2))


class Span(NamedTuple):
    start: int
    stop: int


class Backwards(NamedTuple):
    stop: int
    start: int


@triton.jit
def by_field(out, span, FIXED: tl.constexpr):
    tl.store(out, (span.stop - span.start) * FIXED.stop)


@aggregate
class Counter:
    total: tl.tensor

    @triton.constexpr_function
    def __init__(self, total):
        self.total = total

    @triton.jit
    def tripled(self):
        return self.total * 3


@triton.jit
def aggregated(out, start):
    tl.store(out, Counter(start).tripled())


@triton.constexpr_function
def from_environment(name):
    import os

    return int(os.environ.get(name, 8))


@triton.jit
def asks_environment(out):
    tl.store(out, from_environment("MEANING_SIZE"))


@triton.jit
def multiply_add(out, x, LIMIT: tl.constexpr = float("inf")):
    tl.store(out, tl.minimum(tl.load(x) * tl.load(x + 1) + tl.load(x + 2), LIMIT).to(tl.int32))


@triton.jit
def is_below_five(out, seed):
    tl.store(out, seed - 5 < 0)


@triton.jit
def first_of_tile(out, tiles):
    tl.store(out, tl.sum(tiles.load([0, 0])).to(tl.int32))


@triton.jit
def through_block_pointer(out, x):
    tl.store(
        out,
        tl.sum(
            tl.load(tl.make_block_ptr(x, (3,), (1,), (0,), (4,), (0,)), boundary_check=(0,), padding_option="zero")
        ).to(tl.int32),
    )


@triton.jit
def any_number(out, *terms):
    tl.store(out, terms[0] + terms[1])


@gluon.jit
def laid_out(out, x, LAYOUT: gl.constexpr):
    at = gl.arange(0, 128, layout=LAYOUT)
    gl.store(out + at, gl.load(x + at, at < 1).to(gl.int32), at < 1)
