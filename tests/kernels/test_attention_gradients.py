"""Attention's results and gradients beside a plain implementation in the same dtype, both against float64."""

import itertools
import math
import random

import pytest
import torch
from comparing import assert_as_good_as_plain, misaligned, with_gradients
from torch.utils.checkpoint import checkpoint

from strata_kernels import UnsupportedError, ops
from strata_kernels.ops._attention import reference

pytestmark = pytest.mark.op("attention")
only_bf16 = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
only_fp16 = pytest.mark.parametrize("dtype", [torch.float16], ids=["fp16"])
PREFILL = {"DECODE": False}


@pytest.fixture
def qkv(randn):
    torch.manual_seed(24)  # "twice the error" compares two largest errors, which chance moves

    def make(queries, keys, dim=64, heads=2, kv_heads=1, batch=1):
        return [randn(batch, *sizes, dim) for sizes in ((heads, queries), (kv_heads, keys), (kv_heads, keys))]

    return make


def check(inputs, config=None, gradient=None, **options):
    return assert_as_good_as_plain(
        lambda *each: ops.attention(*each, config=config, **options),
        lambda *each, dtype: reference.attention(*each, dtype=dtype, **options)[0],
        inputs,
        torch.randn_like(inputs[0]) if gradient is None else gradient,
    )


def numbers(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


@pytest.mark.parametrize(
    ("dim", "causal"), [(8, False), (40, True), (64, False), (72, True), (128, False), (264, True)]
)
def test_any_head_dim_that_is_a_multiple_of_8(qkv, dim, causal):
    check(qkv(133, 150, dim) if dim <= 128 else qkv(35, 50, dim), PREFILL, causal=causal)


@pytest.mark.parametrize("window", [(20, 7), (None, 3), (5, None), (70, 70)], ids=str)
def test_two_sided_windows(qkv, window):
    check(qkv(140, 170), PREFILL, window=window)


def test_more_queries_than_keys_leave_rows_blind(qkv):
    _, q_grad, _, _ = check(qkv(70, 30, heads=6, kv_heads=2, batch=2), causal=True)
    assert q_grad[:, :, :40].eq(0).all()


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}], ids=str)
def test_empty(qkv, sizes):
    found = check(qkv(**{"queries": 3, "keys": 4} | sizes))
    assert not any(each.any() for each in found)


@pytest.mark.parametrize("scale", [0.0, -0.2])
def test_scale(qkv, scale):
    check(qkv(40, 50), scale=scale)


@pytest.mark.parametrize("config", [PREFILL, {"DECODE": True}], ids=["prefill", "decode"])
@pytest.mark.parametrize("softcap", [1.5, 1e4])
def test_softcap_and_alibi(qkv, config, softcap):
    inputs = qkv(37, 270, heads=4, kv_heads=2, batch=2)
    slopes = torch.rand((2, 4) if softcap < 2 else (4,), device=inputs[0].device) / 4
    check(inputs, config, softcap=softcap, alibi_slopes=slopes)


@pytest.mark.parametrize("shape", [(2, 2, 45, 70), (45, 70), (2, 1, 1, 70), (2, 45, 1)], ids=str)
@pytest.mark.parametrize("is_additive", [False, True], ids=["boolean", "additive"])
def test_masks(qkv, randn, shape, is_additive):
    inputs = qkv(45, 70, batch=2)
    mask = randn(*shape) > -0.5
    if shape[-2] > 1:
        mask[..., 3, :] = False
    if is_additive:
        mask = randn(*shape).masked_fill(~mask, -math.inf)
    out, q_grad, _, _ = check(inputs, PREFILL, mask=mask, causal=len(shape) == 2)
    if shape[-2] > 1:
        assert not out[:, :, 3].any()
        assert not q_grad[:, :, 3].any()


def test_a_row_under_the_least_float_has_weights_that_sum_to_one(qkv, dtype):
    q, k, v = qkv(20, 50, heads=1)
    mask = torch.zeros(20, 50, dtype=dtype, device=q.device)
    mask[:, 30:] = mask[7] = torch.finfo(dtype).min
    gradient = torch.zeros_like(q)
    gradient[:, :, 7] = 1
    *_, v_grad = with_gradients(lambda *each: ops.attention(*each, mask=mask), (q, k, v), gradient)
    torch.testing.assert_close(v_grad.float().sum(2), torch.ones(1, 1, 64, device=q.device), rtol=0, atol=0.01)


def test_keys_outside_a_sequence_are_not_read_and_get_zeros(qkv):
    q, k, v = qkv(40, 70, batch=3)
    spans = [(3, 69), (41, 60), (7, 7)]
    for sequence, (first, end) in enumerate(spans):
        for tensor in (k, v):
            tensor[sequence, :, :first] = tensor[sequence, :, end:] = math.nan
    firsts, ends = numbers(q, *spans).T
    check((q, k, v), causal=True, left_padding=firsts, key_lengths=ends)


def test_views_and_one_tensor_for_all_three(qkv):
    q, _, _ = qkv(40, 40)
    assert_as_good_as_plain(
        lambda x: ops.attention(*[misaligned(x)] * 3, scale=0.02),
        lambda x, dtype: reference.attention(x, x, x, scale=0.02, dtype=dtype)[0],
        [q],
        torch.ones_like(q[:1, :1, :1, :1]).expand_as(q),
    )


def test_the_log_sum_exp_has_a_gradient_too(qkv):
    def gated(out, lse):
        return (out * torch.sigmoid(lse - 4)[..., None]).to(out.dtype)

    inputs = qkv(40, 50)
    assert_as_good_as_plain(
        lambda *each: gated(*ops.attention(*each, return_lse=True)),
        lambda *each, dtype: gated(*reference.attention(*each, dtype=dtype)),
        inputs,
        torch.randn_like(inputs[0]),
    )


def kept_by(seed, like, heads, queries, keys, rate, config=None):
    """With equal weights and the identity for values, the result is dropout's own mask."""
    values = torch.eye(keys, dtype=like.dtype, device=like.device).expand(len(like), 1, keys, keys)
    torch.manual_seed(seed)
    q = like.new_zeros(len(like), heads, queries, keys)
    return ops.attention(q, values, values, dropout=rate, config=config) != 0


def test_dropout_hides_the_same_weights_in_both_passes(qkv):
    inputs = qkv(150, 64, batch=2)
    kept = kept_by(5, inputs[0], 2, 150, 64, 0.25, {"DECODE": True})

    def ours(*each):
        torch.manual_seed(5)
        return ops.attention(*each, dropout=0.25, causal=True, config=PREFILL)

    def plain(*each, dtype):
        return reference.attention(*each, kept=kept.double() / 0.75, causal=True, dtype=dtype)[0]

    assert_as_good_as_plain(ours, plain, inputs, torch.randn_like(inputs[0]))


@only_fp16
def test_dropout_is_independent_along_every_axis_and_between_calls(randn):
    masks = torch.stack([kept_by(seed, randn(2), 2, 256, 128, 0.3) for seed in (1, 2)]).double()
    spread = 4 / math.sqrt(masks.numel() / 2)
    assert abs(masks.mean() - 0.7) < spread * math.sqrt(0.21)
    for axis in range(masks.dim()):
        assert abs(((masks - 0.7) * (masks.roll(1, axis) - 0.7)).mean()) < spread * 0.21, axis


@only_fp16
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(qkv, is_reentrant):
    inputs = qkv(40, 50)

    def gradients(wrap):
        leaves = [each.clone().requires_grad_() for each in inputs]
        torch.manual_seed(3)
        wrap(lambda *each: ops.attention(*each, dropout=0.5), *leaves).square().sum().backward()
        return [each.grad for each in leaves]

    again = gradients(lambda function, *each: checkpoint(function, *each, use_reentrant=is_reentrant))
    assert all(map(torch.equal, again, gradients(lambda function, *each: function(*each))))


@only_bf16
@pytest.mark.parametrize(
    "factors", [(1e6, 1e-6, 1, 1), (1e-15, 1e15, 1e12, 1e-8), (1, 1, 1e-20, 1e-12), (30, 30, 1e6, 1e6)], ids=str
)
def test_values_beyond_fp16(qkv, factors):
    inputs = qkv(70, 90)
    *scaled, gradient = (
        each * factor for each, factor in zip([*inputs, torch.randn_like(inputs[0])], factors, strict=True)
    )
    check(scaled, gradient=gradient, causal=True)


@only_bf16
@pytest.mark.parametrize("dim", [64, 136])
def test_each_element_is_right_where_rows_and_columns_span_a_wide_range(qkv, dim):
    """Small elements meet large partners here, so the largest error would hide their loss."""
    q, k, v = qkv(40, 50, dim)
    columns = torch.logspace(-7, 7, dim, device=q.device).bfloat16()
    rows = torch.logspace(-6, 6, 40, device=q.device).bfloat16()[:, None]
    inputs = q * columns, k / columns, v * columns
    gradient = torch.randn_like(q) / columns * rows
    found = with_gradients(ops.attention, inputs, gradient)
    exact = with_gradients(lambda *each: reference.attention(*each)[0], [each.double() for each in inputs], gradient)
    for got, want, unit in zip(found, exact, (columns, rows / columns, columns, 1 / columns), strict=True):
        errors = (got.double() - want) / unit
        assert errors.abs().max() < 0.03 * (want / unit).abs().max()


@only_bf16
def test_huge_scores_give_finite_gradients(qkv):
    q, k, v = qkv(40, 50)
    inputs = q * 1e6, k * 1e6, v
    gradient = torch.randn_like(q)
    found = with_gradients(ops.attention, inputs, gradient)
    exact = with_gradients(lambda *each: reference.attention(*each)[0], [each.double() for each in inputs], gradient)
    assert all(each.isfinite().all() for each in found)
    torch.testing.assert_close(found[3].double(), exact[3], rtol=0.02, atol=0.02)


def test_nan_reaches_every_gradient_that_it_should(qkv):
    inputs = qkv(20, 30, heads=1)
    inputs[0][0, 0, 5, 9] = math.nan
    _, q_grad, k_grad, v_grad = with_gradients(ops.attention, inputs, torch.randn_like(inputs[0]))
    assert q_grad.isnan().any(-1).flatten().tolist() == [row == 5 for row in range(20)]
    assert k_grad.isnan().all()
    assert v_grad.isnan().all()


@only_fp16
def test_a_gradient_that_does_not_exist_is_refused(qkv, randn):
    q, k, v = qkv(4, 8)
    with pytest.raises(UnsupportedError, match="no gradient for a mask"):
        ops.attention(q, k, v, mask=randn(4, 8).requires_grad_())
    (first,) = torch.autograd.grad(ops.attention(q.requires_grad_(), k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()


def check_packed(randn, lengths, dim=64, heads=4, kv_heads=2, **options):
    queries, keys = zip(*lengths, strict=True)
    inputs = randn(sum(queries), heads, dim), randn(sum(keys), kv_heads, dim), randn(sum(keys), kv_heads, dim)
    offsets = [numbers(inputs[0], 0, *itertools.accumulate(each)) for each in (queries, keys)]
    sizes = *offsets, max(queries), max(keys)
    assert_as_good_as_plain(
        lambda *each: ops.packed_attention(*each, *sizes, **options),
        lambda *each, dtype: reference.packed_attention(*each, *sizes, dtype=dtype, **options)[0],
        inputs,
        torch.randn_like(inputs[0]),
    )
    _, lse = ops.packed_attention(*inputs, *sizes, return_lse=True, **options)
    torch.testing.assert_close(
        lse, reference.packed_attention(*inputs, *sizes, **options)[1].float(), rtol=0, atol=1e-3
    )


@pytest.mark.op("packed_attention")
@pytest.mark.usefixtures("qkv")
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (9, 2), "softcap": 3.0}], ids=str)
def test_packed_sequences_with_empty_ones(randn, options):
    check_packed(randn, [(0, 0), (140, 140), (0, 9), (5, 0), (1, 33), (40, 17), (0, 0)], **options)


@pytest.mark.op("packed_attention")
@only_fp16
def test_wrong_offsets_show_and_tokens_in_no_sequence_get_zeros(randn):
    x = randn(50, 1, 64)
    offsets = numbers(x, 0, 10, 40)
    out, gradient = with_gradients(lambda x: ops.packed_attention(x, x, x, offsets, offsets, 20, 20), [x], x)
    for each in out, gradient:
        assert each[:10].isfinite().all()
        assert each[10:30].isnan().all()  # that sequence is longer than was said
        assert each[40:].eq(0).all()


@pytest.mark.gpu("too large")
@pytest.mark.usefixtures("qkv")
@pytest.mark.parametrize("seed", range(24))
def test_seeded_shapes_and_options(randn, device, seed):
    draw = random.Random(seed)
    kv_heads = draw.choice([1, 2, 3])
    sizes = {"heads": kv_heads * draw.choice([1, 4]), "kv_heads": kv_heads}
    sizes["dim"] = draw.choice([40, 64, 72, 96, 128, 160, 256, 512])
    lengths = [(draw.choice([0, 1, 300, 777, 1024]), draw.choice([0, 130, 1024, 1301])) for _ in range(5)]
    choices = {
        "causal": True,
        "window": (draw.randrange(400), draw.randrange(400)),
        "softcap": 5.0,
        "alibi_slopes": torch.rand(len(lengths) + 1, sizes["heads"], device=device) / 50,
    }
    options = {name: value for name, value in choices.items() if draw.random() < 0.35}
    check_packed(randn, [*lengths, (513, 513)], **sizes, **options)


@pytest.mark.gpu("too large")
@pytest.mark.parametrize("dim", [64, 128])
def test_long_sequences_give_the_same_bits_each_time_in_linear_memory(qkv, dim):
    inputs = qkv(4100, 4100, dim, heads=4, kv_heads=2)
    gradient = torch.randn_like(inputs[0])
    first = check(inputs, gradient=gradient, causal=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    again = with_gradients(lambda *each: ops.attention(*each, causal=True), inputs, gradient)
    assert torch.cuda.max_memory_allocated() - before < 7 * inputs[0].nbytes
    assert all(map(torch.equal, first, again))
