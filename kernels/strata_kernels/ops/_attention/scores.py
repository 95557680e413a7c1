"""What the forward and the backward pass must agree on: where a sequence lies, and what is done to its scores.

A tensor of (batch, heads, length, dim) comes as a tuple of its pointer and three strides, which count in RUN elements.
Positions count from the tensor's start. Scores are in base 2.

`extras` holds the soft cap, the ALiBi slopes, the mask and the dropout. They are tested as the kernel runs, so they
need no variants of their own.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import as_stored, widen
from strata_kernels.ops._scaling.kernel import INTERPRETED, RUN

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
ODD_STEP = tl.constexpr(0x9E3779B9)
_LOAD_MASK = tl.constexpr(
    "{ .reg .pred is; mov.b32 $0, 0; setp.eq.s32 is, $2, 1; @is ld.global.u8 $0, [$1]; "
    "setp.eq.s32 is, $2, 2; @is ld.global.u16 $0, [$1]; }"
)


@triton.jit
def head_of(tensor, batch, head, DOT: tl.constexpr):
    """The head's first row, and the distance between rows."""
    pointer, batch_stride, head_stride, stride = tensor
    return as_stored(pointer, DOT) + (batch * batch_stride + head * head_stride) * RUN, stride * RUN


@triton.jit
def locate(index, heads, section, tiles):
    """A program's head, counted through all sequences, and its rank among that head's tiles.

    Causal tiles differ in cost, so the longest start first, within sections of heads that share the cache.
    """
    section_start = index // (section * tiles) * section
    section_size = tl.minimum(section, heads - section_start)
    within = index - section_start * tiles
    return section_start + within % section_size, within // section_size


@triton.jit
def span_of(span, sequence):
    """A sequence's first position and its end, both within the tensor, and whether they were given wrongly."""
    starts, starts_step, ends, ends_step, length, longest = span
    first = tl.load(starts + sequence * starts_step, mask=starts_step >= 0, other=0)
    end = tl.load(ends + sequence * ends_step, mask=ends_step >= 0, other=length)
    is_invalid = (first < 0) | (first > end) | (end > length) | (end - first > longest)
    first = tl.minimum(tl.maximum(first, 0), length)
    return first, tl.minimum(tl.maximum(end, first), length), is_invalid


@triton.jit
def hide(scores, start, first_visible, last_visible):
    """The bounds are each row's. They are at least -1, so that no difference overflows."""
    columns = tl.arange(0, scores.shape[1])[None, :]
    is_visible = (columns >= (first_visible - start)[:, None]) & (columns <= (last_visible - start)[:, None])
    return tl.where(is_visible, scores, -float("inf"))


@triton.jit
def after(source, result):
    """The result of a branch, tied to its source by a choice that LLVM then removes.

    Triton keeps one product's result in registers for the next only if it sees that they are chained.
    """
    return tl.where(tl.program_id(0) < 0, source, result)


@triton.jit
def has_extras(extras):
    cap, slopes, mask, dropout = extras
    return (cap != 0) | (slopes[2] >= 0) | (mask[2] != 0) | (dropout[1] != 0)


@triton.jit
def whole_tiles(first, stop, all_see_from, all_see_to, extras, BN: tl.constexpr, BE: tl.constexpr):
    """The start and the length of the run of tiles that need no mask. Before it come whole steps of BE.

    On tensor cores the mask costs about as much as the softmax. With extras, every tile needs it.
    """
    start = first + tl.cdiv(tl.maximum(all_see_from, first) - first, BE) * BE
    end = tl.where(has_extras(extras), 0, tl.minimum(stop, all_see_to + 1))
    return start, (tl.maximum(end, start) - start) // BN * BN


@triton.jit
def capped(scores, extras):
    cap = extras[0]
    if cap != 0:
        x = scores * (1.0 / cap)
        # The second form cancels near zero.
        series = x + x * x * x * (x * x * (2.0 / 15) - 1.0 / 3)
        scores = cap * tl.where(tl.abs(x) < 0.1, series, 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0))
    return scores


@triton.jit
def _mask_bits(addresses, size):
    """Of 1 byte each, or of 2."""
    if INTERPRETED:
        pointers = addresses.to(tl.pointer_type(tl.uint8))
        return tl.load(pointers).to(tl.int32) | (tl.load(pointers + size - 1).to(tl.int32) << 8)
    # `tl.load` would choose a layout of its own, and pass the tile through shared memory.
    return tl.inline_asm_elementwise(_LOAD_MASK, "=r,l,r", [addresses, size], tl.int32, True, 1)


@triton.jit
def biased(scores, extras, sequence, heads, queries, keys, shift):
    """The indices broadcast to the tile, and all exist. A query's own key is `shift` places after it."""
    slopes, slopes_stride, slopes_step = extras[1]
    allowed, added, size, batch_stride, head_stride, query_stride, key_stride = extras[2]
    if slopes_step >= 0:
        slope = tl.load(slopes + sequence * slopes_stride + heads * slopes_step) * LOG2_E
        scores -= slope * tl.abs(queries + shift - keys).to(tl.float32)
    if size != 0:
        start = tl.where(size == 1, allowed.to(tl.int64), added.to(tl.int64))
        rows = start + sequence * batch_stride + heads * head_stride + queries * query_stride
        bits = _mask_bits(rows + keys * key_stride, size)
        if added.dtype.element_ty == tl.float16:
            bias = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * LOG2_E
        else:
            bias = widen(bits.to(tl.int16))
            bias = tl.where(bias < -1e38, bias, bias * LOG2_E)  # the least bf16 is a common mask, and must stay finite
        is_hidden = tl.where(size == 1, bits == 0, bias == -float("inf"))
        scores = tl.where(is_hidden, -float("inf"), scores + tl.where(size == 1, 0.0, bias))
    return scores


@triton.jit
def _mixed(bits):
    """Each bit of the result depends on all of these."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@triton.jit
def is_kept(extras, heads, queries, keys):
    """By dropout. It is a hash of the seed and the place, so any tile of either pass gets the same answer."""
    seed, threshold, _ = extras[3]
    bits = tl.load(seed)
    of_head = _mixed(bits.to(tl.uint32) ^ heads.to(tl.uint32))
    of_query = _mixed(of_head + queries.to(tl.uint32) * ODD_STEP)
    of_key = (bits >> 32).to(tl.uint32) + keys.to(tl.uint32) * ODD_STEP
    return (_mixed(of_query ^ of_key) >> 1).to(tl.int32) >= threshold
