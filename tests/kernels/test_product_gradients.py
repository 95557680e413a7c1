"""The gradients of the matrix products and of `rms_norm`, beside torch's own in the same dtype and in float64."""

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_as_good_as_plain, with_gradients

from strata_kernels import UnsupportedError, ops
from strata_kernels.ops._int8_linear import reference as int8
from strata_kernels.ops._linear import decoding
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant

only_fp16 = pytest.mark.parametrize("dtype", [torch.float16], ids=["fp16"])


@pytest.mark.op("linear")
@pytest.mark.parametrize("rows", [(2, 21), (0,), ()], ids=str)
def test_linear(randn, rows):
    inputs = randn(*rows, 300), randn(77, 300, scale=0.1), randn(77)
    assert_as_good_as_plain(ops.linear, lambda *each, dtype: F.linear(*each), inputs, randn(*rows, 77))


def quantized(op, device):
    """The op as a function of x and the bias, and its weight in float64."""
    if op == "int8_linear":
        weight, scales = (each.to(device) for each in int8.random_weight(40, 512))
        return lambda x, bias: ops.int8_linear(x, weight, scales, bias), weight.double() * scales[:, None]
    if op == "nvfp4_linear":
        codes, scales = (each.to(device) for each in nvfp4.random_weight(40, 512))
        factor = torch.tensor(1e-3, device=device)
        return lambda x, bias: ops.nvfp4_linear(x, codes, scales, factor, bias), nvfp4.dequantize(
            codes, scales
        ) * factor
    blocks = quant.random_weight(40, 512, "Q6_K").to(device)
    return lambda x, bias: getattr(ops, op)(x, blocks, "Q6_K", bias), quant.dequantize(blocks, "Q6_K").double()


@pytest.mark.parametrize(
    "op",
    [
        pytest.param(op, marks=pytest.mark.op(op, through="linear"))
        for op in ("int8_linear", "nvfp4_linear", "quant_linear", "quant_matvec")
    ],
)
def test_a_quantized_weight_is_decoded_in_parts(op, randn, device, dtype, monkeypatch):
    monkeypatch.setattr(decoding, "_MOST_BYTES", 1)
    function, weight = quantized(op, device)
    gradient = randn(5, 40)
    _, x_grad, bias_grad = with_gradients(function, (randn(5, 512), randn(40)), gradient)
    allowed = torch.finfo(dtype).eps * (gradient.double().abs() @ weight.abs())
    assert ((x_grad - gradient.double() @ weight).abs() <= allowed).all()
    torch.testing.assert_close(bias_grad, gradient.float().sum(0).to(dtype))


@pytest.mark.op("int8_linear", evidence=False)
@only_fp16
def test_scales_that_want_a_gradient_are_refused(randn, device):
    weight, scales = (each.to(device) for each in int8.random_weight(16, 64))
    with pytest.raises(UnsupportedError, match="with respect to its scales"):
        ops.int8_linear(randn(2, 64), weight, scales.requires_grad_()).sum().backward()


@pytest.mark.op("rms_norm")
@pytest.mark.parametrize("shape", [(200,), (3, 40)], ids=str)
def test_rms_norm(randn, shape):
    def plain(x, weight, dtype):
        return x * torch.rsqrt(x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + 0.01) * weight

    inputs = randn(2, 9, *shape), randn(*shape)
    assert_as_good_as_plain(lambda x, weight: ops.rms_norm(x, shape, weight, 0.01), plain, inputs, randn(2, 9, *shape))


@pytest.mark.op("linear", evidence=False)
@pytest.mark.gpu("autocast")
def test_autocast_converts_float32_and_passes_its_gradient_back(randn, dtype):
    def model(x, weight):
        heads = ops.linear(x, weight).view(1, 2, -1, 64)
        return ops.attention(heads.float(), heads, heads.float())

    inputs = randn(40, 64), randn(64, 64, scale=0.1)
    gradient = randn(1, 2, 20, 64)
    with torch.autocast("cuda", dtype):
        result, *gradients = with_gradients(model, [each.float() for each in inputs], gradient)
        expected, *wanted = with_gradients(model, inputs, gradient)
    assert torch.equal(result, expected)
    torch.testing.assert_close(gradients, [each.float() for each in wanted])
