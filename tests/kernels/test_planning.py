"""Real models' calls find their variants in this wheel, and fit this arch. Nothing is launched, so no GPU is needed."""

import itertools

import pytest
import torch
from planning import PlanningCache

from strata_kernels import ops
from strata_kernels.ops import _wheel
from strata_kernels.ops._dequantize.formats import FORMATS

GRID_LIMITS = (2**31 - 1, 65535, 65535)
TOKENS = (1, 2, 3, 8, 16, 17, 300, 4096)


def blank(dtype, *shape):
    return torch.empty(shape, dtype=dtype)  # never touched, so it takes no memory


def products(dtype):
    for tokens, (columns, depth), start in itertools.product(TOKENS, ((4096, 4096), (1001, 28672)), (0, 1)):
        x = blank(dtype, tokens, depth + start)[:, start:]
        bias = blank(dtype, columns)
        ops.rms_norm(x, depth)
        ops.linear(x, blank(dtype, columns, depth), bias)
        ops.int8_linear(x, blank(torch.int8, columns, depth), blank(torch.float32, columns), bias)
        ops.nvfp4_linear(x, blank(torch.uint8, columns, depth // 2), blank(torch.uint8, columns, depth // 16), 2, bias)
        for name, block in FORMATS.items():
            weight = blank(torch.uint8, columns, depth // block.weights * block.size)
            ops.quant_linear(x, weight, name, bias)
            if tokens == 1:
                ops.quant_matvec(x, weight, name, bias)
    x = blank(dtype, 4, 64).requires_grad_()
    torch.autograd.grad(ops.nvfp4_linear(x, blank(torch.uint8, 64, 32), blank(torch.uint8, 64, 4)), x, x)


def attentions(dtype):
    table, lengths = blank(torch.int32, 2, 256), blank(torch.int32, 2)
    for queries, dim in itertools.product(TOKENS, range(8, 513, 24)):
        q, k, pages = blank(dtype, 2, 16, queries, dim), blank(dtype, 2, 4, 4096, dim), blank(dtype, 512, 16, 4, dim)
        ops.attention(q, k, k)
        ops.attention(q, k, k, causal=True, left_padding=lengths, window=1024, return_lse=True)
        ops.paged_attention(q, pages, pages, table, lengths)
        if queries == 17:
            torch.autograd.grad(ops.attention(q.requires_grad_(), k[:, :, :99], k[:, :, :99]), q, q)


def images(dtype):
    layers = ((8, 4, 512), (128, 512, 512), (511, 256, 256), (1024, 128, 128), (1024, 128, 3))
    for (side, depth, channels), size, stride in itertools.product(layers, (1, 3), (1, 2)):
        weight = blank(dtype, channels, size, size, depth).movedim(-1, 1)
        for x in (blank(dtype, 1, side, side, depth).movedim(-1, 1), blank(dtype, 1, depth, side, side)):
            ops.conv2d(x, weight, None, stride, size // 2)
            ops.group_norm(x, 4, silu=True)


@pytest.fixture
def launches(manifest, monkeypatch):
    cache = PlanningCache(manifest)
    monkeypatch.setattr(_wheel, "cache", lambda: cache)
    monkeypatch.setattr(_wheel, "DEVICE_TYPE", "cpu")
    for calls, dtype in itertools.product((products, attentions, images), (torch.float16, torch.bfloat16)):
        calls(dtype)
    return cache.launches


def test_every_call_is_served_within_the_archs_limits_and_every_kernel_is_used(launches, manifest):
    for variant, grid, _, shared in launches:
        assert all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False)), variant.label
        assert shared <= variant.shared <= manifest.cell.arch.shared_limit - variant.static_shared, variant.label
    assert {launch.variant.kernel for launch in launches} == {variant.kernel for variant in manifest.variants()}
