"""FlashAttention-2's functions, torch's attention and the stand-in package, beside their documented meanings."""

import importlib.metadata
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_as_good_as_plain, assert_matches
from torch.nn.attention import SDPBackend, sdpa_kernel

from strata_kernels import LaunchError, UnsupportedError, flash_attn
from strata_kernels.flash_attn import bert_padding, for_torch, rotary
from strata_kernels.ops._attention import reference

pytestmark = [pytest.mark.op("attention", evidence=False), pytest.mark.parametrize("dtype", [torch.half], ids=["fp16"])]


@pytest.fixture(autouse=True)
def seeded(device):
    torch.manual_seed(24)


def plain(q, k, v, dtype=torch.float64, **options):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return reference.attention(*heads_first, dtype=dtype, **options)[0].transpose(1, 2)


def numbers(like, *values):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


@pytest.mark.parametrize("dim", [64, 59])
def test_the_plain_form_takes_its_arguments_in_order(randn, dim):
    slopes = randn(4).float().abs() / 9
    assert_as_good_as_plain(
        lambda q, k, v: flash_attn.flash_attn_func(q, k, v, 0.0, None, False, (11, 0), 2.0, slopes, True),
        lambda *each, dtype: plain(*each, dtype, window=(11, 0), softcap=2.0, alibi_slopes=slopes),
        (randn(2, 30, 4, dim), randn(2, 41, 2, dim), randn(2, 41, 2, dim)),
        randn(2, 30, 4, dim),
    )


def test_the_packed_forms(randn):
    qkv = randn(2, 30, 3, 2, 64)
    offsets = numbers(qkv, 0, 30, 60)
    forms = [
        lambda x: flash_attn.flash_attn_qkvpacked_func(x, causal=True),
        lambda x: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True),
        lambda x: flash_attn.flash_attn_varlen_qkvpacked_func(x.flatten(0, 1), offsets, 30, causal=True),
        lambda x: flash_attn.flash_attn_varlen_kvpacked_func(
            x.flatten(0, 1)[:, 0], x.flatten(0, 1)[:, 1:], offsets, offsets, 30, 30, causal=True
        ),
    ]
    for form in forms:
        assert_as_good_as_plain(
            lambda x, form=form: form(x).view(2, 30, 2, 64),
            lambda x, dtype: plain(*x.unbind(2), dtype, causal=True),
            [qkv],
            randn(2, 30, 2, 64),
        )


def test_the_log_sum_exp_comes_with_return_attn_probs_unless_there_is_dropout(randn):
    x = randn(2, 9, 3, 64)
    _, lse, _ = flash_attn.flash_attn_func(x, x, x, return_attn_probs=True)
    torch.testing.assert_close(lse, reference.attention(*[x.transpose(1, 2)] * 3)[1].float())
    with pytest.raises(UnsupportedError, match="return_attn_probs=False"):
        flash_attn.flash_attn_func(x, x, x, 0.1, return_attn_probs=True)


def test_unpadding_and_padding_around_the_varlen_form(randn):
    x = randn(3, 20, 2, 64)
    present = torch.arange(20, device=x.device) < numbers(x, 20, 0, 7)[:, None]
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(x, present.long())
    out = flash_attn.flash_attn_varlen_func(tokens, tokens, tokens, offsets, offsets, longest, longest)
    want = plain(x, x, x, key_lengths=lengths) * present[..., None, None]
    assert_matches(bert_padding.pad_input(out, indices, 3, 20), want, noise=3e-3)


def turned(x, angles, is_interleaved):
    """Each pair as a complex number. The angles are (batch, length, pairs)."""
    pairs = angles.shape[-1]
    firsts, seconds = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if is_interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., firsts].double(), x[..., seconds].double()) * torch.exp(1j * angles[:, :, None])
    result = x.clone()
    result[..., firsts] = product.real.to(x.dtype)
    result[..., seconds] = product.imag.to(x.dtype)
    return result


@pytest.mark.parametrize("layout", ["plain", "indexed", "paged"])
@pytest.mark.parametrize(("causal", "is_interleaved"), [(True, False), (False, True)])
def test_a_cache_gets_the_new_keys_turned(randn, layout, causal, is_interleaved):
    q, k, v = randn(2, 3, 4, 64), randn(2, 3, 2, 64), randn(2, 3, 2, 64)
    caches = randn(2, 3, 48, 2, 64)
    lengths = numbers(q, 31, 6)
    rows = numbers(q, 0, 1) if layout == "plain" else numbers(q, 2, 0)
    where = {
        "plain": {"cache_leftpad": numbers(q, 4, 0)},
        "indexed": {"cache_batch_idx": rows},
        "paged": {"block_table": rows[:, None] * 3 + numbers(q, 0, 1, 2)},
    }[layout]
    angles = randn(48, 16).double()
    places = lengths[:, None] + numbers(q, 0, 1, 2)
    wanted = caches.clone()
    wanted[0, rows[:, None], places] = turned(k, angles[places], is_interleaved)
    wanted[1, rows[:, None], places] = v
    turned_q = turned(q, angles[places if causal else places[:, :1]], is_interleaved)

    given = caches.view(2, 9, 16, 2, 64) if layout == "paged" else caches
    options = {"causal": causal, "rotary_interleaved": is_interleaved, "num_splits": 2}
    out = flash_attn.flash_attn_with_kvcache(q, *given, k, v, angles.cos(), angles.sin(), lengths, **where, **options)
    torch.testing.assert_close(caches, wanted)
    spans = {"key_lengths": lengths + 3, "left_padding": where.get("cache_leftpad")}
    assert_matches(out, plain(turned_q, *wanted[:, rows], causal=causal, **spans), noise=4e-3)


def test_varlen_queries_over_a_paged_cache(randn):
    q = randn(25, 2, 64)
    caches = randn(2, 2, 48, 2, 64)
    table = numbers(q, 0, 1, 2, 3, 4, 5).view(2, 3)
    sizes = numbers(q, 0, 20, 25), numbers(q, 0, 33, 81), 20, 48
    out = flash_attn.flash_attn_varlen_func(q, *caches.view(2, 6, 16, 2, 64), *sizes, causal=True, block_table=table)
    dense = torch.cat([caches[:, 0, :33], caches[:, 1]], 1)
    assert_matches(out, reference.packed_attention(q, *dense, *sizes, causal=True)[0], noise=3e-3)


def test_what_the_cache_form_cannot_honour_is_an_error(randn):
    x = randn(1, 4, 1, 64)
    before = x.clone()
    table = numbers(x, 0)[None]
    for options, error, words in [
        ({"k": x, "v": x}, LaunchError, "cache_seqlens together"),
        ({"rotary_cos": x[0, :, 0, :8], "rotary_sin": x[0, :, 0, :8]}, LaunchError, "are for new keys"),
        ({"cache_batch_idx": table[0], "block_table": table}, LaunchError, "Pass only one"),
        ({"num_splits": 65}, UnsupportedError, "num_splits is 65"),
    ]:
        with pytest.raises(error, match=words):
            flash_attn.flash_attn_with_kvcache(x, x, x, **options)
    assert torch.equal(x, before)


def test_the_rotary_embedding_of_packed_sequences(randn):
    x = randn(7, 2, 64)
    angles = randn(20, 32).double()
    got = rotary.apply_rotary_emb(
        x, angles.cos(), angles.sin(), False, False, numbers(x, 5, 9, 2), numbers(x, 0, 3, 3, 7), 4
    )
    torch.testing.assert_close(got, turned(x[None], angles[numbers(x, 5, 6, 7, 2, 3, 4, 5)][None], False)[0])


@pytest.fixture
def imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "real", [None, "raise RuntimeError('FlashAttention only supports Ampere GPUs or newer.')", "pass"]
)
def test_it_stands_in_unless_the_real_package_runs(imports, tmp_path, monkeypatch, dtype, device, real):
    if device.type == "cpu":
        pytest.skip("needs a GPU: the real package is tried on it")
    monkeypatch.delenv("STRATA_KERNELS_AS", raising=False)
    if real:
        (tmp_path / "flash_attn.py").write_text(f"def flash_attn_func(q, k, v): {real}")
        monkeypatch.syspath_prepend(tmp_path)
    assert flash_attn.install() == (real != "pass")
    imported = importlib.import_module("flash_attn")
    assert (imported.flash_attn_func is flash_attn.flash_attn_func) == (real != "pass")
    if real != "pass":
        assert importlib.metadata.version("flash-attn") == imported.__version__ == "2.8.3"
        assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
        assert importlib.import_module("flash_attn.bert_padding").pad_input is bert_padding.pad_input
        assert importlib.import_module("flash_attn.layers.rotary").apply_rotary_emb is rotary.apply_rotary_emb
        assert importlib.util.find_spec("flash_attn.modules") is None


@pytest.fixture
def taken(device, monkeypatch):
    """The calls of torch's attention that came to ours."""
    if device.type == "cpu":
        pytest.skip("needs a GPU: only its tensors are taken")
    calls = []
    attend = for_torch.attend_any_width
    monkeypatch.setattr(for_torch, "attend_any_width", lambda *each: calls.append(each) or attend(*each))
    original = F.scaled_dot_product_attention
    flash_attn.replace_sdpa()
    yield calls
    flash_attn.restore_sdpa()
    assert F.scaled_dot_product_attention is original


@pytest.mark.parametrize(("queries", "keys"), [(20, 33), (33, 20)])
def test_torchs_causal_mask_starts_at_the_top_left(randn, taken, queries, keys):
    inputs = randn(2, 4, queries, 36), randn(2, 2, keys, 36), randn(2, 2, keys, 20)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=inputs[0].device).tril()
    assert_as_good_as_plain(
        lambda *each: F.scaled_dot_product_attention(*each, is_causal=True, enable_gqa=True),
        lambda *each, dtype: reference.attention(*each, mask=mask, dtype=dtype)[0],
        inputs,
        randn(2, 4, queries, 20),
    )
    assert len(taken) == 1


def test_torch_keeps_the_calls_that_it_serves_as_well_or_alone(randn, taken, manifest):
    x = randn(1, 2, 20, 64)
    F.scaled_dot_product_attention(*[x.float()] * 3)
    F.scaled_dot_product_attention(x, x, x, randn(20, 20).requires_grad_())
    F.scaled_dot_product_attention(x[0], x[0], x[0])
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(x, x, x)
    assert not taken
    F.scaled_dot_product_attention(x, x, x)
    assert bool(taken) == (manifest.cell.arch.name == "sm75")
