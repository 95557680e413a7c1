"""Attention in bf16, on tensor cores that have only fp16.

Each row of Q, K and V is scaled to the top of fp16's range by a power of two. The factors of Q and K are applied to the
fp32 scores. Those of V go into the weights, which are then scaled by their running maximum, `unit`, to fit fp16 too.
The sum of weight * value counts in unit / WEIGHT_TOP.

The loop also carries `signs`, from which `doubtful_results` bounds what fp16 has lost: the largest factor of each query
and of each column of a tile of keys, the most that each row's weights have lost, and V's least scaled elements.
"""

import triton
import triton.language as tl

from strata_kernels.ops._numerics.kernel import power_of_two, widen
from strata_kernels.ops._scaling.kernel import (
    ONE_LOSS,
    RUN,
    least_ranks,
    loses_digits,
    magnitudes_of,
    ranks,
    shift_for,
)

# Moved from K's factors to Q's, so that a score stays finite in spite of Q's scaling.
HEADROOM = tl.constexpr(2.0**16)
WEIGHT_TOP = tl.constexpr(2.0**15)  # scaled rows are below it too
LEAST_UNIT = tl.constexpr(2.0**-111)  # WEIGHT_TOP over it is finite
# Tensor cores that have bf16 round each weight by up to 2**-8.
NEGLIGIBLE = tl.constexpr(2.0**-9)
NEGLIGIBLE_IN_SCORE = tl.constexpr(2.0**-12)


@triton.jit
def no_signs(BM: tl.constexpr, BN: tl.constexpr, HEAD_DIM: tl.constexpr):
    rows = tl.zeros((BM,), tl.float32)
    return rows, tl.zeros((BN,), tl.float32), rows, ranks(tl.zeros((BN, HEAD_DIM // RUN), tl.float32))


@triton.jit
def to_fp16(bits):
    """bf16 rows as fp16, the factor that restores each, and the least ranks of the scaled elements."""
    values = widen(bits)
    shift = shift_for(tl.max(tl.abs(values), 1))
    scaled = values * power_of_two(-shift)[:, None]
    return scaled.to(tl.float16), power_of_two(shift), least_ranks(scaled)


@triton.jit
def scale_weights(weights, v_factor, decay, unit, lost):
    """The weights for fp16, the factor by which earlier sums shrink, and the new `unit` and `lost`."""
    weights *= v_factor[None, :]
    old_unit = unit * decay
    unit = tl.maximum(tl.maximum(old_unit, tl.max(tl.abs(weights), 1)), LEAST_UNIT)
    inverse = 1.0 / unit
    weights *= (inverse * WEIGHT_TOP)[:, None]
    decay = old_unit * inverse
    least = magnitudes_of(tl.min(ranks(weights), 1))
    return weights, decay, unit, lost * decay + tl.where(loses_digits(least, least), ONE_LOSS * weights.shape[1], 0.0)


@triton.jit
def doubtful_results(total, unit, signs, scale, keys, dim):
    """1 for each row whose scores or sums may be off by more than is negligible, or are not finite."""
    q_factors, k_factors, lost_weights, v_least = signs
    least = magnitudes_of(tl.min(v_least))
    lost_values = tl.where(loses_digits(least, least), keys * ONE_LOSS, 0.0)
    # The least term stands for the underflow of a row's scale.
    score_errors = (q_factors * scale + 2.0**-100) * tl.max(k_factors) * dim * (2 * ONE_LOSS * WEIGHT_TOP)
    errors = (lost_weights + lost_values) * WEIGHT_TOP
    # In a large unit, what underflows in fp32 may be of any size.
    errors += tl.where(unit > 1, 2.0**-90, 0.0)
    sizes = tl.abs(total)
    is_sound = (sizes < float("inf")) & (errors[:, None] <= sizes * NEGLIGIBLE)
    is_unused = tl.arange(0, total.shape[1])[None, :] >= dim
    return tl.where(score_errors <= NEGLIGIBLE_IN_SCORE, tl.max(tl.where(is_sound | is_unused, 0, 1), 1), 1)
