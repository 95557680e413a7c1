import math

import pytest
import torch
from comparing import assert_matches, misaligned, padded, strided

from strata_kernels import UnsupportedError, ops
from strata_kernels.ops._attention import reference

pytestmark = pytest.mark.op("attention")
PREFILL, DECODE, TMA = {"DECODE": False}, {"DECODE": True}, {"TMA": True}
each_kernel = pytest.mark.parametrize(
    ("config", "queries"), [(PREFILL, 40), (DECODE, 2), (TMA, 40)], ids=["prefill", "decode", "tma"]
)


@pytest.fixture
def qkv(randn, manifest, request):
    if TMA in request.node.callspec.params.values() and not manifest.variants("attention_tma"):
        pytest.skip(f"the TMA kernel is not built for {manifest.cell.arch}")

    def make(queries, keys, dim=64, heads=1, kv_heads=1, batch=1):
        return randn(batch, heads, queries, dim), randn(batch, kv_heads, keys, dim), randn(batch, kv_heads, keys, dim)

    return make


def check(q, k, v, config=None, **options):
    out, lse = ops.attention(q, k, v, return_lse=True, config=config, **options)
    want, want_lse = reference.attention(q, k, v, **options)
    # The probabilities are rounded to the inputs' type before they meet v.
    assert_matches(out, want, noise=3 * torch.finfo(q.dtype).eps)
    torch.testing.assert_close(lse, want_lse.float(), rtol=1e-5, atol=1e-4)
    return out, lse


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_prefill(qkv, dim, causal):
    check(*qkv(67, 150, dim, heads=2), PREFILL, causal=causal)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("config", [TMA], ids=["tma"])
def test_prefill_through_the_copy_engine(qkv, config, dim):
    q, k, v = qkv(35, 170, dim, heads=4, kv_heads=2, batch=2)
    k[:, :, 150:] = v[:, :, 150:] = math.nan
    check(q, padded(k)[:, :, :150], v[:, :, :150], config, causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_decode_over_split_keys(qkv, dim):
    check(*qkv(2, 270, dim, heads=2), DECODE, causal=True)


@pytest.mark.parametrize(("config", "queries"), [(PREFILL, 19), (DECODE, 1)], ids=["prefill", "decode"])
def test_batches_and_groups_of_three(qkv, config, queries):
    check(*qkv(queries, 21, heads=6, kv_heads=2, batch=2), config, causal=True)


@pytest.mark.gpu("too large")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "queries", "keys"),
    [
        (1, 16, 16, 2048, 2048),
        (3, 28, 4, 777, 1031),
        (37, 5, 5, 515, 300),
        (1, 2, 1, 45, 9001),
        (1, 32, 8, 1, 20011),
        (70, 8, 2, 1, 600),
        (2, 71, 1, 5, 4097),
    ],
)
def test_the_sizes_of_models(qkv, dim, causal, batch, heads, kv_heads, queries, keys):
    check(*qkv(queries, keys, dim, heads, kv_heads, batch), causal=causal)


@pytest.mark.gpu("too large")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("config", [TMA], ids=["tma"])
def test_many_tiles_through_the_copy_engine(qkv, config, dim, causal):
    check(*qkv(1500, 2001, dim, heads=12, kv_heads=4, batch=2), config, causal=causal)


def test_the_reference_is_torchs_attention_with_the_mask_aligned_bottom_right():
    q, k, v = torch.randn(2, 4, 5, 8).double(), torch.randn(2, 2, 9, 8).double(), torch.randn(2, 2, 9, 8).double()
    mask = torch.arange(9) <= torch.arange(4, 9)[:, None]
    theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    torch.testing.assert_close(reference.attention(q, k, v, causal=True)[0], theirs)


@pytest.mark.parametrize(
    ("config", "queries", "keys"),
    [(PREFILL, 200, 30), (TMA, 200, 30), (DECODE, 5, 2), (PREFILL, 20, 0), (DECODE, 1, 0)],
)
def test_a_row_that_sees_no_key_gives_zeros_and_infinity(qkv, config, queries, keys):
    out, lse = check(*qkv(queries, keys), config, causal=True)
    assert out[:, :, : queries - keys].eq(0).all()
    assert lse[:, :, : queries - keys].eq(math.inf).all()


@pytest.mark.gpu("too large")
def test_rows_that_see_no_key_or_only_some_splits(qkv):
    check(*qkv(300, 280), DECODE, causal=True)


@each_kernel
@pytest.mark.parametrize("scale", [0.0, -0.2, 4.0])
def test_scale(qkv, config, queries, scale):
    check(*qkv(queries, 130), config, causal=True, scale=scale)


@pytest.mark.parametrize(("config", "queries"), [(PREFILL, 40), (DECODE, 2)], ids=["prefill", "decode"])
@pytest.mark.parametrize(
    "view",
    [
        misaligned,
        padded,
        strided,
        pytest.param(lambda t: t.transpose(1, 2).contiguous().transpose(1, 2), id="heads_inside"),
        pytest.param(lambda t: torch.cat([t, t * math.nan], 2)[:, :, : t.shape[2]], id="start_of_a_cache"),
        pytest.param(lambda t: t[:, :1].expand_as(t), id="expanded"),
    ],
)
def test_views(qkv, config, queries, view):
    check(*map(view, qkv(queries, 45, heads=2, kv_heads=2)), config)


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
@pytest.mark.parametrize(
    "factors", [(1e6, 1e-6, 1), (1e-33, 1e33, 1e30), (1e33, 1e-33, 1), (1, 1, 1e-20), (1e6, 1e6, 1e6)], ids=str
)
def test_values_beyond_fp16(qkv, config, queries, factors):
    tensors = [tensor * factor for tensor, factor in zip(qkv(queries, 260), factors, strict=True)]
    before = [tensor.clone() for tensor in tensors]
    check(*tensors, config, causal=True)
    assert all(map(torch.equal, tensors, before))


@each_kernel
@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
def test_a_huge_key_and_value_do_not_disturb_the_rows_that_cannot_see_them(qkv, config, queries):
    q, k, v = qkv(queries, 70)
    k[:, :, -1] = q[:, :, -1] * 1e15
    v[:, :, -1] *= 1e30
    check(q, k, v, config, causal=True)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"heads": 0}, {"queries": 0}], ids=str)
def test_empty(qkv, empty):
    q, k, v = qkv(**{"queries": 3, "keys": 4} | empty)
    out, lse = ops.attention(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])


def test_prefill_at_head_dim_512_is_refused_with_the_manifests_reason(qkv, manifest):
    with pytest.raises(UnsupportedError, match=f"HEAD_DIM=512.*not built for {manifest.cell.arch}.*at most 16 queries"):
        ops.attention(*qkv(17, 32, 512))
