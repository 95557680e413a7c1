"""Kernels that a known fault would get wrong, beside torch's integers and float64."""

import ctypes

import pytest

import strata_kernels
from support.projects import FAULTY

CELLS = "sm120-cu13", "sm90-cu12", "sm90-cu13", "sm80-cu12", "sm75-cu12"
pytestmark = [pytest.mark.isolated, pytest.mark.parametrize("cell", CELLS), pytest.mark.usual("sm120")]
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@pytest.fixture
def start(bench, cell):
    """Called in the test's own process. It gives torch and the cache."""

    def start(*kernels):
        bench.install(FAULTY, cell, kernels)
        return bench.start(cell.partition("-")[0]), strata_kernels.load("faulty")

    return start


def test_negations_reach_their_minima_and_maxima(start):
    torch, cache = start("extrema")
    for dtype in (torch.int32, torch.int16):
        a, b = torch.randint(-1000, 900, (2, 1024), dtype=dtype)
        a[5] = -5000
        expected = {
            "magnitudes": torch.maximum(a.abs(), b.abs()),
            "peak": torch.full_like(a, 5000),
            "distance": torch.maximum((a - b).abs(), b),
            "least": torch.minimum(torch.minimum(-a, b), a + b),
        }
        for form, right in expected.items():
            cache.kernel("extrema")[(1,)](a, b, out := torch.zeros_like(a), FORM=form)
            assert torch.equal(out, right), (dtype, form)


def test_a_packed_sum_keeps_its_constant(start):
    torch, cache = start("remainders")
    at = torch.arange(256, dtype=torch.int32)
    cache.kernel("remainders")[(1,)](out := torch.zeros_like(at))
    assert torch.equal(out[::2], torch.where(at // 8 % 2 == 1, (at * 9 + 1) % 1000, at)[::2])


@pytest.mark.parametrize("kind", ["kernel", "library"])
def test_cuda_code_keeps_both(start, bench, kind):
    if kind == "library" and not bench.has_gpu:
        pytest.skip("the simulator runs no host library")
    torch, cache = start("mixed" if kind == "kernel" else "library")
    a, b, c, largest, sums = tensors = torch.randint(-1000, 900, (5, 128), dtype=torch.int32)
    if kind == "kernel":
        cache.kernel("mixed")[(1,)](*tensors)
    else:
        assert cache.library("library").launch(*(ctypes.c_void_p(each.data_ptr()) for each in tensors)) == 0
    assert torch.equal(largest, torch.maximum(torch.maximum(-a, b), c))
    assert torch.equal(sums, (a + 5) & 0xFFFF)


def test_a_narrowed_float_keeps_its_mask_in_triton(start):
    torch, cache = start("magnitudes")
    values = torch.randn(1024)
    out = torch.zeros(1024, dtype=torch.half)
    cache.kernel("magnitudes")[(1,)](values, out)
    assert torch.equal(out, values.half().abs())


def test_a_narrowed_float_keeps_its_mask_in_cuda(start):
    torch, cache = start("exponents")
    values = torch.randn(256)
    out = torch.zeros(256, dtype=torch.int16)
    cache.kernel("exponents")[(1,)](values, out)
    assert torch.equal(out, values.half().view(torch.int16) & 0x7C00)


def operand(torch, kind, packed_axis):
    """Its values, and its bytes. They are small, so that bf16 holds them even times 2**-127."""
    if kind == "e4m3":
        values = torch.randint(-4, 5, (64, 64)).float()
        return values.double(), values.to(torch.float8_e4m3fn).view(torch.uint8)
    codes = torch.randint(16, (64, 64))
    low, high = (codes.index_select(packed_axis, torch.arange(first, 64, 2)) for first in (0, 1))
    return torch.tensor(FP4, dtype=torch.float64)[codes], (low | high << 4).byte()


@pytest.mark.usual("sm80 sm120")
def test_a_scale_byte_of_0_is_the_smallest_scale_and_255_is_nan(start):
    torch, cache = start("scaled", "scaled_by_older_triton")
    manifest = cache.selection().manifest
    variants = [*manifest.variants("scaled"), *manifest.variants("scaled_by_older_triton")]
    assert len(variants) >= 5
    # In the first block of 32, one side has the smallest scale, and the other makes up for it.
    smallest, large = (torch.tensor([[first, 120]] * 64, dtype=torch.uint8) for first in (0, 240))
    large[3, 1] = 255

    def decoded(scales):
        powers = torch.ldexp(torch.ones(64, 2, dtype=torch.float64, device="cpu"), scales.cpu().double() - 127).cuda()
        return powers.where(scales != 255, torch.nan).repeat_interleave(32, 1)

    for variant in variants:
        kind, along_k = variant.constants["KIND"], variant.constants["ALONG_K"]
        (a, a_bytes), (b, b_bytes) = operand(torch, kind, int(along_k)), operand(torch, kind, int(not along_k))
        for a_scales, b_scales in ((smallest, large), (large, smallest)):
            out = torch.zeros(64, 64)
            cache.kernel(variant.kernel)[(1,)](a_bytes, a_scales, b_bytes, b_scales, out, **variant.constants)
            left = a * decoded(a_scales)
            right = b * decoded(b_scales).T
            exact = left @ right
            assert torch.equal(out.isnan(), exact.isnan()), variant.label
            assert not ((out - exact).abs() > 2**-20 * (left.abs() @ right.abs())).any(), variant.label
