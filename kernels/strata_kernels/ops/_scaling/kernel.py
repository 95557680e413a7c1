"""Scales rows of bf16 by powers of two into fp16's range, and finds the results that this may have spoiled.

A scaled element keeps all its digits unless it is below WHOLE_FROM, and is then off by at most ONE_LOSS. A kernel
bounds what such losses can have done to each sum. Where that is not negligible, or the sum is not finite, the row is
doubtful, and the kernel computes it again with fp32 multiply-adds, in groups of GROUP rows.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import as_stored, dot_rows, power_of_two, widen

WHOLE_FROM = tl.constexpr(2.0**-17)
ONE_LOSS = tl.constexpr(2.0**-25)
FP16_LIMIT = tl.constexpr(2.0**16)
GROUP = tl.constexpr(16)
RUN = tl.constexpr(8)  # elements that one thread loads at once
NEGLIGIBLE = tl.constexpr(2.0**-14)  # as a fraction of |x| @ |weight|. Rounding the result to bf16 takes up to 2**-8
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FACTS = tl.constexpr(3)  # for each staged row: its shift, how many elements lost digits, and the sum of magnitudes


@triton.jit
def shift_for(peak, TOP: tl.constexpr = 14):
    """The exponent e that puts peak / 2**e between 2**TOP and twice as much."""
    return tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) - (127 + TOP), -126)


@triton.jit
def loses_digits(values, scaled):
    return (tl.abs(scaled) < WHOLE_FROM) & (values != 0)


@triton.jit
def ranks(values):
    """Integers in the order of the magnitudes, but that zero comes last. The shift drops the sign."""
    return (values.to(tl.uint32, bitcast=True) << 1) - 1


@triton.jit
def magnitudes_of(ranked):
    return ((ranked + 1) >> 1).to(tl.float32, bitcast=True)


@triton.jit
def least_ranks(tile):
    """The least of each RUN neighbours in a row, which are all in one thread's registers."""
    return tl.min(tl.reshape(ranks(tile), (tile.shape[0], tile.shape[1] // RUN, RUN)), 2)


@triton.jit
def unshift(sums, row_shifts, column_shifts):
    """sums * 2**(row's shift + column's). Either factor alone might overflow, so a row's is applied in two parts."""
    safe_for_any_sum = tl.minimum(tl.maximum(row_shifts, -64), 64)
    sums = sums * power_of_two(safe_for_any_sum)[:, None] * power_of_two(column_shifts)[None, :]
    return sums * power_of_two(row_shifts - safe_for_any_sum)[:, None]


@triton.jit
def stage_rows(x, staged, facts, K, x_stride, x_step, staged_stride, BK: tl.constexpr):
    """Convert one bf16 row to fp16, divided by 2**shift, and note its FACTS."""
    row = tl.program_id(0).to(tl.int64)
    target = staged.to(tl.pointer_type(tl.float16)) + row * staged_stride
    source = as_stored(x, "fp16") + row * x_stride
    columns = tl.arange(0, BK)
    peak = tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        values = widen(tl.load(source + (start + columns).to(tl.int64) * x_step, mask=start + columns < K, other=0))
        peak = tl.maximum(peak, tl.abs(values))
    shift = shift_for(tl.max(peak))
    losses = tl.zeros((BK,), tl.float32)
    magnitudes = tl.zeros((BK,), tl.float32)
    for start in range(0, K, BK):
        values = widen(tl.load(source + (start + columns).to(tl.int64) * x_step, mask=start + columns < K, other=0))
        scaled = values * power_of_two(-shift)
        tl.store(target + start + columns, scaled.to(tl.float16), mask=start + columns < K)
        losses += loses_digits(values, scaled).to(tl.float32)
        magnitudes += tl.abs(scaled)
    tl.store(facts + row * FACTS, shift.to(tl.float32))
    tl.store(facts + row * FACTS + 1, tl.sum(losses))
    tl.store(facts + row * FACTS + 2, tl.sum(magnitudes))


@triton.jit
def load_facts(facts, rows, live):
    shifts = tl.load(facts + rows * FACTS, mask=live, other=0).to(tl.int32)
    losses = tl.load(facts + rows * FACTS + 1, mask=live, other=0)
    return shifts, losses, tl.load(facts + rows * FACTS + 2, mask=live, other=0)


@triton.jit
def least_sizes(xs, ws):
    """For each row, the least element of |xs| @ |ws|.T. The whole product's is no smaller than one slice's."""
    zeros = tl.zeros((xs.shape[0], ws.shape[0]), tl.float32)
    return tl.min(dot_rows(tl.abs(xs), tl.abs(ws), zeros, "fp16"), 1)


@triton.jit
def doubtful_rows(sums, errors, floors):
    """1 for each row with a sum that is not finite, or whose error is not negligible beside it or the row's floor."""
    sizes = tl.abs(sums)
    is_sound = (sizes < float("inf")) & (errors <= tl.maximum(sizes, floors[:, None]) * NEGLIGIBLE)
    return tl.max(tl.where(is_sound, 0, 1), 1)


@triton.jit
def groups_to_check(doubtful):
    """All of them if any row is doubtful, and otherwise none."""
    count = tl.max(doubtful) * (doubtful.shape[0] // GROUP)
    if not INTERPRETED:
        # The mark tells the build to choose a tile by the spills of the code that usually runs.
        count = tl.inline_asm_elementwise("mov.b32 $0, $1; // slow path", "=r,r", [count], tl.int32, True, 1)
    return count


@triton.jit
def in_group(doubtful, group):
    """Which rows of one group are doubtful."""
    COUNT: tl.constexpr = doubtful.shape[0] // GROUP
    return tl.max(tl.where(tl.arange(0, COUNT)[:, None] == group, tl.reshape(doubtful, (COUNT, GROUP)), 0), 0)
