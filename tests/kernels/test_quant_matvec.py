import numpy
import pytest
import torch
from comparing import Fenced, assert_matches, misaligned, padded, strided

from strata_kernels import ops
from strata_kernels.ops._dequantize.formats import FORMATS
from strata_kernels.ops._quant_matvec import reference

gguf = pytest.importorskip("gguf")
pytestmark = pytest.mark.op("quant_matvec")
each_format = pytest.mark.parametrize("quant_type", FORMATS)


def dequantized_by_gguf(weight, quant_type):
    return torch.from_numpy(gguf.dequantize(weight.cpu().numpy(), gguf.GGMLQuantizationType[quant_type])).double()


def product(x, weight, quant_type):
    return x.double() @ dequantized_by_gguf(weight, quant_type).to(x.device).T


@pytest.fixture
def exact(device, dtype):
    """Makes an x that 8 bits and a scale for each 32 columns hold exactly, so that any error is the kernel's."""

    def make(tokens, columns):
        blocks = torch.randint(-127, 128, (tokens, columns // 32, 32))
        blocks[..., 5] = -127
        return (blocks * 2.0 ** torch.randint(-9, -5, (tokens, columns // 32, 1))).flatten(1).to(device, dtype)

    return make


@each_format
def test_the_reference_dequantizes_as_gguf_does(quant_type):
    weight = reference.random_weight(7, 512, quant_type)
    ours = reference.dequantize(weight, quant_type)
    theirs = dequantized_by_gguf(weight, quant_type)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)


@each_format
@pytest.mark.parametrize("tokens", [1, 2, 3, 5, 8])
@pytest.mark.parametrize(("rows", "columns"), [(1, 256), (1001, 2816), (9, 200960)], ids=["tiny", "odd", "sliced"])
def test_each_window_matches_gguf(exact, randn, device, quant_type, tokens, rows, columns):
    x = exact(tokens, columns)
    weight = reference.random_weight(rows, columns, quant_type).to(device)
    bias = randn(rows)
    fenced = Fenced(x, tokens, rows, margin=3)
    ops.quant_matvec(x, weight, quant_type, bias, out=fenced.out)
    want = product(x, weight, quant_type) + bias.double()
    assert_matches(fenced.out, want, noise=2e-5 if rows > 1 else 1e-2)
    fenced.assert_intact()


@each_format
@pytest.mark.parametrize(("rows", "columns"), [(4096, 4096), (70001, 256)])
def test_rounding_x_costs_under_one_percent(randn, device, quant_type, rows, columns):
    x = randn(2, 1, columns)
    weight = reference.random_weight(rows, columns, quant_type).to(device)
    got = ops.quant_matvec(x, weight, gguf.GGMLQuantizationType[quant_type])
    want = product(x, weight, quant_type)
    assert (got - want).norm() / want.norm() < 0.01
    assert_matches(got, want, noise=0.08)


@each_format
def test_the_last_row_at_every_alignment(exact, device, quant_type):
    x = exact(2, FORMATS[quant_type].weights)
    for rows in range(40, 48):
        weight = reference.random_weight(rows, x.shape[1], quant_type).to(device)
        assert_matches(ops.quant_matvec(x, weight, quant_type), product(x, weight, quant_type))


def test_q8_0_as_gguf_quantizes_it(exact, device):
    x = exact(1, 1024)
    dense = torch.randn(64, 1024)
    weight = torch.from_numpy(gguf.quantize(dense.numpy(), gguf.GGMLQuantizationType.Q8_0)).to(device)
    assert_matches(ops.quant_matvec(x, weight, "Q8_0"), x.double() @ dense.double().to(device).T, noise=0.04)


@each_format
@pytest.mark.parametrize("view", [misaligned, padded, strided])
def test_views(exact, randn, device, quant_type, view):
    x = exact(3, 512)
    wide = reference.random_weight(50, 1024, quant_type).to(device)
    bias = randn(50)
    weight = wide[:, wide.shape[1] // 2 :]
    got = ops.quant_matvec(view(x), weight, quant_type, view(bias))
    assert_matches(got, product(x, weight.contiguous(), quant_type) + bias.double())


@each_format
def test_zeros_and_nan_keep_to_their_tokens(randn, device, quant_type):
    x = randn(3, 256)
    x[0] = 0
    x[1, 77] = torch.nan
    got = ops.quant_matvec(x, reference.random_weight(9, 256, quant_type).to(device), quant_type)
    assert got[0].eq(0).all()
    assert got[1].isnan().all()
    assert got[2].isfinite().all()


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=["bf16"])
@pytest.mark.parametrize("factor", [2.0**80, 2.0**-80])
def test_values_beyond_fp16(exact, device, quant_type, factor):
    x = exact(2, 512) * factor
    weight = reference.random_weight(33, 512, quant_type).to(device)
    assert_matches(ops.quant_matvec(x, weight, quant_type), product(x, weight, quant_type))


@pytest.mark.parametrize(("tokens", "rows", "columns"), [(0, 8, 32), (3, 0, 32), (3, 8, 0)])
def test_empty(randn, device, tokens, rows, columns):
    weight = reference.random_weight(rows, columns, "Q8_0").to(device)
    bias = randn(rows)
    assert torch.equal(ops.quant_matvec(randn(tokens, columns), weight, "Q8_0", bias), bias.expand(tokens, rows))


@pytest.mark.op("dequantize")
@each_format
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"])
def test_dequantize_gives_ggufs_very_bits(device, dtype, quant_type):
    """Every byte is random, so the factors cover all of fp16."""
    block = FORMATS[quant_type]
    wide = torch.randint(256, (301, 14 * block.size), dtype=torch.uint8)
    weight = wide.to(device)[:, 3 * block.size :]
    with numpy.errstate(all="ignore"):
        want = dequantized_by_gguf(weight.contiguous(), quant_type).float().to(dtype)
    got = ops.dequantize(weight, quant_type, dtype).cpu()
    assert torch.equal(got.isnan(), want.isnan())
    assert torch.equal(*(each.masked_fill(want.isnan(), 0).view(torch.uint8) for each in (got, want)))


@pytest.mark.op("quant_linear")
@each_format
@pytest.mark.parametrize("tokens", [1, 11, 16, 17, 333])
def test_quant_linear_takes_any_number_of_tokens(exact, randn, device, dtype, quant_type, tokens):
    x = exact(tokens, 768)
    weight = reference.random_weight(601, 768, quant_type).to(device)
    bias = randn(601)
    dense = dequantized_by_gguf(weight, quant_type).to(device)
    fenced = Fenced(x, tokens, 601)
    ops.quant_linear(x, weight, quant_type, bias, out=fenced.out)
    want = x.double() @ (dense.float().to(dtype).double() if tokens > 16 else dense).T + bias.double()
    assert_matches(fenced.out, want, noise=1e-4)
    fenced.assert_intact()


@pytest.mark.op("quant_linear")
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"),
    [(300, 1001, 512), pytest.param(4100, 8200, 4352, marks=pytest.mark.gpu("too large"))],
)
def test_quant_linear_in_workspaces_of_every_size(randn, device, dtype, tokens, rows, columns):
    x = randn(2, tokens // 2, columns)
    weight = reference.random_weight(rows, columns, "Q4_K").to(device)
    bias = randn(rows)
    want = x.double() @ reference.dequantize(weight, "Q4_K").float().to(dtype).double().T + bias.double()
    least, best = (ops.quant_linear_workspace_size(x, weight, minimum=minimum) for minimum in (True, False))
    for size in (least, (least + best) // 2, best):
        workspace = torch.full((size,), 255, dtype=torch.uint8, device=device)
        assert_matches(ops.quant_linear(x, weight, "Q4_K", bias, workspace=workspace), want, noise=2e-4)
