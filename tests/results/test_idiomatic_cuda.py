"""CUDA kernels that use wmma, CUB, cooperative groups and the maths library, beside torch."""

from pathlib import Path

import pytest

import strata_kernels

pytestmark = [pytest.mark.isolated, pytest.mark.usual("sm86")]


@pytest.fixture
def start(bench):
    def start(name):
        bench.install(Path(__file__).parents[1] / "support/idiomatic", "sm86-cu12", [name])
        return bench.start("sm86"), strata_kernels.load("idiomatic").kernel(name)[(1,)]

    return start


def test_wmma_products_of_each_type_and_shape(start):
    torch, launch = start("products")
    factors = torch.randint(-3, 4, (2, 32, 32)).double()
    first = torch.randint(-9, 10, (256,)).double()
    outs = [first.repeat(4).float(), first.half(), first[:64].clone(), first.int()]
    launch(*(factors.to(each) for each in (torch.half, torch.bfloat16, torch.float, torch.double, torch.int8)), *outs)
    shapes = (16, 16), (32, 8), (8, 32), (16, 16), (8, 32), (8, 8), (32, 8)
    for out, (rows, columns) in zip([*outs[0].chunk(4), *outs[1:]], shapes, strict=True):
        product = (factors[0, :rows] @ factors[1, :columns].T).flatten()
        assert torch.equal(out.double(), 2 * (first[: len(product)] + product)), (out.dtype, rows, columns)


def test_cub_and_cooperative_groups(start):
    torch, launch = start("sort_and_scan")
    keys = torch.randint(-(10**6), 10**6, (256,)).int()
    expected = keys.sort().values
    sums = torch.zeros_like(keys)
    of_tiles = torch.zeros(128, dtype=torch.int32)
    launch(keys, sums, of_tiles)
    assert torch.equal(keys, expected)
    assert torch.equal(sums, expected.cumsum(0).int())
    assert torch.equal(of_tiles, sums[15::16].repeat_interleave(8))


def test_the_maths_library_with_its_slow_paths(start):
    torch, launch = start("functions")
    x = torch.logspace(-20, 30, 128).double()
    out = torch.zeros(6, 128, dtype=torch.double)
    launch(x, out)
    torch.testing.assert_close(out[:3], torch.stack([x.sin(), x.lgamma(), x**0.3]), rtol=1e-13, atol=0)
    singles = torch.stack([x.tan(), x.erf(), x.fmod(torch.tensor(0.7).item())])
    torch.testing.assert_close(out[3:], singles, rtol=1e-6, atol=0)
