"""bf16 is right for any data, though sm70 and sm75 multiply it as fp16."""

import math
import random

import pytest
import torch

from strata_kernels import ops
from strata_kernels.ops._attention import reference as attention_reference
from strata_kernels.ops._nvfp4_linear import reference as nvfp4_reference
from support import ranges

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
TILES = ("small", 5), ("medium", 40), ("large", 40)
each_tile = pytest.mark.parametrize(("batch", "rows"), TILES)
ONE_ROUNDING = 2.0**-8 + 2.0**-13


@pytest.fixture
def seeds(device, request):
    """The interpreter is slow, so there each tile takes a part of the first seeds."""
    count = len(ranges.DIFFICULTIES)
    if device.type == "cuda":
        return range(12 * count)
    return range(random.Random(request.node.name).randrange(3), 2 * count, 3)


@pytest.mark.op("linear")
@each_tile
def test_linear(device, dtype, seeds, batch, rows):
    for seed in seeds:
        x, weight = ranges.operands(seed, rows, 24, 272 if seed % 4 else 139, dtype)
        got = ops.linear(x.to(device), weight.to(device), config={"BATCH": batch})
        ranges.assert_within(got, x, weight, ONE_ROUNDING, f"seed {seed}")


@pytest.mark.op("nvfp4_linear")
@pytest.mark.parametrize(("batch", "rows"), [("single", 1), *TILES])
def test_nvfp4_linear(device, dtype, seeds, batch, rows):
    for seed in seeds:
        _, x = ranges.operands(seed, 24, rows, 144, dtype)
        # The weights are zero wherever x is large, so that its small elements decide the result.
        is_small = x.float().abs().nan_to_num(0, 0).amax(0) <= x.float().abs().nan_to_num(0, 0).amax(0).median()
        codes = torch.randint(16, (24, 144), dtype=torch.uint8) * is_small
        weight = codes[:, ::2] | codes[:, 1::2] << 4
        scales = torch.randint(1, 0x7F, (24, 9), dtype=torch.uint8)
        got = ops.nvfp4_linear(x.to(device), weight.to(device), scales.to(device), config={"BATCH": batch})
        ranges.assert_within(got, x, nvfp4_reference.dequantize(weight, scales), ONE_ROUNDING, f"seed {seed}")


@pytest.mark.op("conv2d")
def test_conv2d(device, dtype, seeds):
    for seed in seeds:
        x, weight = ranges.operands(seed, 40, 72, 272, dtype)
        got = ops.conv2d(x.to(device).view(1, 5, 8, -1).permute(0, 3, 1, 2), weight.to(device)[:, :, None, None])
        ranges.assert_within(got.permute(0, 2, 3, 1).flatten(0, 2), x, weight, ONE_ROUNDING, f"seed {seed}")


def gated_scores(q, k, v, choose):
    ranges.gate(q, k, choose)


def masked_scores(q, k, v, choose):
    ranges.mask(*choose([(q, k), (k, q)]), choose)


def values_against_weights(q, k, v, choose):
    """Keys of tiny weight hold huge values, in some columns. In the others, the keys of large weight hold zeros."""
    fading = torch.linspace(0, choose([15, 30, 60]), len(k)).double()
    fading = fading.flip(0) if choose([False, True]) else fading
    q[:, 0] = math.sqrt(q.shape[1])
    k[:, 0] = -fading
    v[:, ::2] *= fading.exp()[:, None] ** choose([0, 1])
    v[fading < 0.8 * fading.max(), 1::2] = 0


def far_columns(q, k, v, choose):
    v *= ranges.powers(-choose([20, 50, 100]), 20, v.shape[1])


def far_keys(q, k, v, choose):
    """Each column is held by some of the keys, and those differ in size."""
    part = torch.arange(len(v)) * 4 // len(v)
    v *= ranges.powers(-100, 100, 4)[part, None] * (torch.arange(v.shape[1]) % 4 == part[:, None])


def subnormal_queries(q, k, v, choose):
    ranges.subnormals(q, k, choose)


def infinite_value(q, k, v, choose):
    """Its key has a weight that is tiny, but not zero."""
    q[:, 0] = math.sqrt(q.shape[1])
    k[:, 0] = 0
    k[0, 0] = -choose([0, 30, 50])
    v[0, 3] = choose([math.inf, -math.inf])


ATTENTION = (
    gated_scores,
    masked_scores,
    values_against_weights,
    far_columns,
    far_keys,
    subnormal_queries,
    infinite_value,
)


@pytest.mark.op("attention")
@pytest.mark.parametrize("difficulty", ATTENTION)
@pytest.mark.parametrize(("decode", "queries"), [(False, 19), (True, 2)], ids=["prefill", "decode"])
def test_attention(device, dtype, difficulty, decode, queries):
    on_gpu = device.type == "cuda"
    for seed in range(24 if on_gpu else 1):
        torch.manual_seed(seed)
        dim = (64, 128, 256, 80, 512, 64)[seed % 6]
        keys = 300 if on_gpu else 70
        q, k, v = (torch.randn(size, dim, dtype=torch.double) for size in (queries * (1 + 6 * (seed % 2)), keys, keys))
        difficulty(q, k, v, random.Random(seed).choice)
        q, k, v = (each.to(dtype)[None, None] for each in (q, k, v))
        causal = bool(seed // 6 % 2)
        got = ops.attention(q.to(device), k.to(device), v.to(device), causal=causal, config={"DECODE": decode})
        identity = torch.eye(keys).double()[None, None]
        weights, _ = attention_reference.attention(q, k, identity, causal=causal)
        # The weights are rounded once, and so is the result.
        ranges.assert_within(got[0, 0], weights[0, 0], v[0, 0].T, 2.5 * 2.0**-8, f"seed {seed}")


@pytest.fixture
def work(simulator, device, manifest):
    """Gives the instructions that a call takes. The slow path adds a tenth or more."""
    if not simulator or not manifest.variants("stage_rows"):
        pytest.skip("needs the simulator, and an arch that multiplies bf16 as fp16")
    torch.manual_seed(0)

    def work(op, *tensors, **options):
        before = simulator.gpu.totals.instructions
        op(*(each.to(device) if torch.is_tensor(each) else each for each in tensors), **options)
        return simulator.gpu.totals.instructions - before

    return work


@pytest.mark.op("linear", evidence=False)
def test_the_data_of_models_keeps_the_linears_on_tensor_cores(dtype, work):
    plain = torch.randn(20, 256).to(dtype), torch.randn(24, 256).to(dtype)
    x = torch.nn.functional.gelu(torch.randn(20, 256).double() * 4)
    weight = torch.randn(24, 256) / 50
    x[:, 100] = 3000
    x[3] = 0
    x[4] = math.nan
    weight[:, 70] = 1e-12
    weight[5, 200] = 10
    usual = work(ops.linear, *plain)
    assert work(ops.linear, x.to(dtype), weight.to(dtype)) < 1.01 * usual
    assert work(ops.linear, plain[0], weight.tril().to(dtype)) < 1.01 * usual
    packed = nvfp4_reference.random_weight(24, 256)
    assert work(ops.nvfp4_linear, x.to(dtype), *packed) < 1.01 * work(ops.nvfp4_linear, plain[0], *packed)
    assert (
        work(ops.linear, *ranges.operands(ranges.DIFFICULTIES.index(ranges.needle), 20, 24, 256, dtype)) > 1.1 * usual
    )


@pytest.mark.op("attention", evidence=False)
def test_sharp_scores_and_padded_heads_keep_attention_on_tensor_cores(dtype, work):
    q, k, v = torch.randn(3, 1, 1, 70, 64).to(dtype)
    usual = work(ops.attention, q, k, v, causal=True)
    assert work(ops.attention, q * 20, k, v, causal=True) < 1.01 * usual
    v[..., 40:] = 0
    assert work(ops.attention, q, k, v, causal=True) < 1.01 * usual
    assert work(ops.attention, q * 1e20, k, v, causal=True) > 1.1 * usual
