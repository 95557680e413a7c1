import math

import pytest
import torch
from comparing import assert_matches

from strata_kernels import ops
from strata_kernels.ops._attention import reference

pytestmark = pytest.mark.op("paged_attention")


@pytest.fixture
def problem(randn, device):
    """As an engine leaves it: shuffled blocks, -1 after each sequence's last, and NaN wherever no key is."""

    def make(lengths, queries, size, dim=64, heads=2, kv_heads=1):
        width = -(-max(lengths) // size) + 1
        table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
        caches = randn(table.numel(), 2, size, kv_heads, dim)
        for row, length in zip(table, lengths, strict=True):
            caches[row[length // size], :, length % size :] = caches[row[length // size + 1 :].long()] = math.nan
            row[-(-length // size) :] = -1
        q = randn(len(lengths), heads, queries, dim)
        return q, caches[:, 0], caches[:, 1], table.to(device), torch.tensor(lengths, dtype=torch.int32, device=device)

    return make


def check(*tensors, **options):
    out, lse = ops.paged_attention(*tensors, return_lse=True, **options)
    want, want_lse = reference.paged_attention(*tensors, **options)
    assert_matches(out, want, noise=3 * torch.finfo(out.dtype).eps)
    torch.testing.assert_close(lse, want_lse.float(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("dim", "size"), [(64, 16), (80, 1), (256, 48), (512, 7)])
def test_each_tile(problem, dim, size):
    check(*problem([37, 0], 2, size, dim))


def test_split_keys_in_a_window(problem):
    check(*problem([300], 1, 16, heads=1), window=270)


def test_caches_with_heads_outside_the_block(problem):
    q, k, v, *paging = problem([20], 1, 16, kv_heads=2)
    check(q, k.transpose(1, 2).contiguous().transpose(1, 2), v, *paging, causal=False)


@pytest.mark.gpu("too large")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(("batch", "queries", "size"), [(1, 1, 16), (37, 1, 32), (5, 4, 528), (2, 333, 16)])
def test_the_sizes_of_models(problem, dim, batch, queries, size):
    check(*problem(torch.randint(1, 5000, (batch,)).tolist(), queries, size, dim, heads=14, kv_heads=2))


@pytest.mark.parametrize("block", [-1, 10**6])
def test_a_block_outside_the_cache_gives_nan_for_that_sequence(problem, block):
    q, k, v, table, lengths = problem([32, 32], 1, 16, heads=1)
    table[0, 1] = block
    got = ops.paged_attention(q, k.nan_to_num(), v.nan_to_num(), table, lengths)
    assert got[0].isnan().all()
    assert got[1].isfinite().all()
