"""Each mistake is an error that names it, raised before any launch."""

import pytest
import torch
from calls import SHAPE, WITH_CONFIG, WITH_OUT, make_call
from comparing import misaligned
from evidence import OPS, Ledger

from strata_kernels import LaunchError, MissError, UnsupportedError, ops


@pytest.fixture(autouse=True)
def nothing_is_launched(request):
    yield
    (ledger,) = (plugin for plugin in request.config.pluginmanager.get_plugins() if isinstance(plugin, Ledger))
    assert not ledger.launched


@pytest.fixture
def x(device):
    return torch.randn(SHAPE).to(device, torch.bfloat16)


@pytest.fixture
def call(op, x):
    return make_call(op, x.dtype, x.device)


@pytest.mark.parametrize("op", WITH_CONFIG)
def test_a_config_that_the_wheel_lacks(call, x):
    with pytest.raises(MissError, match=r"no config \(BM=48\).*\n  .*BM="):
        call(x, config={"BM": 48})


@pytest.mark.parametrize("op", WITH_OUT)
def test_a_wrong_out(call, x):
    with pytest.raises(LaunchError, match=r"out is torch\.float16 .* must be torch\.bfloat16"):
        call(x, out=x.half())
    with pytest.raises(LaunchError, match=r"shape \(3, 256\).* shape \(4, 256\)"):
        call(x, out=x[:3].clone())
    with pytest.raises(LaunchError, match="last stride must be 1"):
        call(x, out=x.T.contiguous().T)
    with pytest.raises(LaunchError, match="its rows overlap"):
        call(x, out=x[:1].clone().expand(SHAPE))


@pytest.mark.parametrize("op", WITH_OUT)
def test_an_out_that_overlaps_x(call, x):
    both = torch.cat([x, x])
    with pytest.raises(LaunchError, match="out overlaps x"):
        call(both[:4], out=both[3:7])
    wide = torch.cat([x, x], 1)
    with pytest.raises(LaunchError, match="out overlaps x"):
        call(wide[:, :256], out=wide[:, 255:511])


@pytest.mark.parametrize("op", OPS)
def test_two_devices(call, x):
    with pytest.raises(LaunchError, match=r"is on meta and .* Move them to one GPU"):
        call(x.to("meta"))


@pytest.mark.parametrize("op", OPS)
def test_float32(call, x):
    with pytest.raises(LaunchError, match=r"torch\.float32\. Convert it"):
        call(x.float())


@pytest.mark.parametrize("op", WITH_OUT)
def test_out_with_a_gradient(call, x):
    with pytest.raises(LaunchError, match="is for inference"):
        call(x.requires_grad_(), out=torch.empty_like(x))


def test_linear(x):
    weight = x.repeat(64, 1)
    with pytest.raises(LaunchError, match="out overlaps weight"):
        ops.linear(x, weight, out=weight[-4:])
    with pytest.raises(LaunchError, match=r"weight is .* \(256, 255\)\. It must be .* \(256, 256\)"):
        ops.linear(x, weight[:, 1:])
    with pytest.raises(LaunchError, match="bias is"):
        ops.linear(x, weight, x[0, 1:])
    with pytest.raises(LaunchError, match="workspace overlaps weight"):
        ops.linear(x, weight, workspace=weight)
    with pytest.raises(LaunchError, match="multiple of 16 bytes"):
        ops.linear(x, weight, workspace=weight.clone().view(-1)[1:])
    with pytest.raises(MissError, match="no config"):
        ops.linear(x[:0], weight, config={"BLOCK": 16})


def test_rms_norm(x):
    with pytest.raises(LaunchError, match="the shape comes second"):
        ops.rms_norm(x, x[0])
    with pytest.raises(LaunchError, match="must end with normalized_shape"):
        ops.rms_norm(x, [128])


def test_attention(x):
    q = x.view(1, 4, 4, 64)
    with pytest.raises(LaunchError, match="4 heads, which must be a multiple of the 3"):
        ops.attention(q, q[:, :3], q[:, :3])
    with pytest.raises(LaunchError, match="v is"):
        ops.attention(q, q, q[:, :, :3])
    with pytest.raises(LaunchError, match="batch, heads, length, head dim"):
        ops.attention(x, x, x)
    with pytest.raises(UnsupportedError, match=r"head dim is 48.*Pad"):
        ops.attention(*[q[..., :48]] * 3)


def test_quant_matvec(x):
    blocks = x.new_zeros(5, 145, dtype=torch.uint8)
    with pytest.raises(UnsupportedError, match="Q8_0 and Q4_K"):
        ops.quant_matvec(x, blocks, "Q6_K")
    with pytest.raises(LaunchError, match=r"must be torch\.uint8 of shape \(5, 272\)"):
        ops.quant_matvec(x, blocks, "Q8_0")
    with pytest.raises(LaunchError, match="multiple of 16 bytes"):
        ops.quant_matvec(x, blocks[:, 1:], "Q4_K")
    with pytest.raises(LaunchError, match="12 tokens, and the most is 8"):
        ops.quant_matvec(x.repeat(3, 1), blocks[:, 1:].clone(), "Q4_K")


def test_nvfp4_linear(x):
    codes, scales = x.new_zeros(5, 128, dtype=torch.uint8), x.new_zeros(5, 16, dtype=torch.uint8)
    with pytest.raises(LaunchError, match=r"block_scales is torch\.float16"):
        ops.nvfp4_linear(x, codes, scales.half())
    with pytest.raises(LaunchError, match="K a multiple of 16"):
        ops.nvfp4_linear(x[:, 2:], codes, scales)
    with pytest.raises(LaunchError, match="Make it contiguous"):
        ops.nvfp4_linear(x, codes.T.contiguous().T, scales)
    with pytest.raises(LaunchError, match="multiple of 8 bytes"):
        ops.nvfp4_linear(x, misaligned(codes), scales)
    with pytest.raises(LaunchError, match="tensor_scale is"):
        ops.nvfp4_linear(x, codes, scales, x[0].float())
