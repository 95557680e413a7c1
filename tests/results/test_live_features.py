"""Features of newer cards, through live compiles, beside plain Triton or torch."""

import pytest

import strata_kernels
from support.projects import LIVE

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize("arch", ["sm60", "sm75", "sm86", "sm90", "sm120"])
@pytest.mark.usual("sm75 sm120")
def test_the_features_that_reports_trip_on(bench, arch, monkeypatch):
    monkeypatch.syspath_prepend(LIVE)
    torch = bench.start(arch)
    import feature_kernels as kernels
    import triton

    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8))
    a, b = (torch.randn(3, 64, 64).half() for _ in range(2))
    packed = torch.randint(256, (32, 64), dtype=torch.uint8)
    scales = torch.randint(124, 130, (64, 2), dtype=torch.uint8)
    expected, out, summed = (torch.full((64, 64), torch.nan) for _ in range(3))
    kernels.half_by_fp4[(1,)](a, packed, scales, expected)
    rows = torch.randperm(100)[:32].int()
    table = torch.zeros(100, 64).half()
    gathered = torch.zeros(32, 64).half()
    doubled = torch.ones(128 * 4096)
    transposed = torch.full((128, 128), torch.nan)
    strata_kernels.activate()
    kernels.stored_transposed[(1,)](a, b, transposed)
    kernels.half_by_fp4[(1,)](a, packed, scales, out)
    kernels.move_rows[(1,)](a, rows, table, 100, True)
    kernels.move_rows[(1,)](gathered, rows, table, 100, False)
    for options in ({"launch_pdl": True}, {"num_ctas": 1 if arch == "sm120" else 2}) * 10:  # no simulated clusters
        kernels.double_after_waiting[(4096,)](doubled, **options)
    kernels.product_at_claimed_places[(1,)](a, b, summed, torch.zeros(1, dtype=torch.int32), 3)
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-3)
    assert table.equal(torch.zeros_like(table).index_copy(0, rows.long(), a[0, :32]))
    product = a[0, :32].view(128, 16).float() @ b[0, :32].view(16, 128).float()
    torch.testing.assert_close(transposed.T, product, rtol=1e-4, atol=1e-3)
    assert gathered.equal(a[0, :32])
    assert doubled.unique().tolist() == [2**20]
    torch.testing.assert_close(summed, (a.float() @ b.float()).sum(0), rtol=1e-4, atol=1e-3)
