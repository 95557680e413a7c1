"""Each mistake is an error that names it, raised before any launch."""

import pytest
import torch
from calls import SHAPE, WITH_CONFIG, WITH_MATRIX_OUT, WITH_OUT, WITH_X, make_call
from comparing import misaligned
from evidence import Ledger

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


@pytest.mark.parametrize("op", WITH_MATRIX_OUT)
def test_a_wrong_out(call, x):
    with pytest.raises(LaunchError, match=r"out is torch\.float16 .* must be torch\.bfloat16"):
        call(x, out=x.half())
    with pytest.raises(LaunchError, match=r"shape \(3, 256\).* shape \(4, 256\)"):
        call(x, out=x[:3].clone())
    with pytest.raises(LaunchError, match="last stride must be 1"):
        call(x, out=x.T.contiguous().T)
    with pytest.raises(LaunchError, match="its rows overlap"):
        call(x, out=x[:1].clone().expand(SHAPE))


@pytest.mark.parametrize("op", WITH_MATRIX_OUT)
def test_an_out_that_overlaps_x(call, x):
    both = torch.cat([x, x])
    with pytest.raises(LaunchError, match="out overlaps x"):
        call(both[:4], out=both[3:7])
    wide = torch.cat([x, x], 1)
    with pytest.raises(LaunchError, match="out overlaps x"):
        call(wide[:, :256], out=wide[:, 255:511])


@pytest.mark.parametrize("op", WITH_X)
def test_two_devices(call, x):
    with pytest.raises(LaunchError, match=r"is on meta and .* Move them to one GPU"):
        call(x.to("meta"))


@pytest.mark.parametrize("op", WITH_X)
def test_float32(call, x):
    with pytest.raises(LaunchError, match=r"torch\.float32\. Convert it"):
        call(x.float())


@pytest.mark.parametrize("op", WITH_OUT)
def test_out_with_a_gradient(call, x):
    with pytest.raises(LaunchError, match="no argument may require a gradient"):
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
    with pytest.raises(UnsupportedError, match=r"head dim is 44.*Pad"):
        ops.attention(*[q[..., :44]] * 3)
    with pytest.raises(LaunchError, match=r"key_lengths is torch\.int64 .* must be torch\.int32"):
        ops.attention(q, q, q, key_lengths=x.new_ones(1, dtype=torch.int64))
    for options in ({"window": 2}, {"window": 0, "causal": True}):
        with pytest.raises(LaunchError, match="a positive number of keys, with causal=True"):
            ops.attention(q, q, q, **options)


def test_paged_attention(x):
    q = x.view(1, 4, 4, 64)
    table = x.new_zeros(1, 4, dtype=torch.int32)
    with pytest.raises(LaunchError, match=r"block_table is torch\.int64"):
        ops.paged_attention(q, q, q, table.long(), table[:, 0])
    with pytest.raises(LaunchError, match="Its last stride must be 1"):
        ops.paged_attention(q, q, q, table[:, ::2], table[:, 0])
    with pytest.raises(LaunchError, match="must start at a multiple of 16 bytes"):
        ops.paged_attention(q, misaligned(q), q, table, table[:, 0])


def test_int8_linear(x, manifest):
    weight = x.new_zeros(8, 256, dtype=torch.int8)
    scales = x.new_ones(8, dtype=torch.float32)
    with pytest.raises(LaunchError, match=r"weight is torch\.uint8"):
        ops.int8_linear(x, weight.view(torch.uint8), scales)
    with pytest.raises(LaunchError, match="Make it contiguous"):
        ops.int8_linear(x, weight.T.contiguous().T, scales)
    with pytest.raises(LaunchError, match=r"scales is torch\.float16"):
        ops.int8_linear(x, weight, scales.half())
    with pytest.raises(LaunchError, match="int8_linear_workspace_size tells"):
        ops.int8_linear(x, weight, scales, workspace=weight[:4].clone())
    with pytest.raises(LaunchError, match="no sum overflows int32"):
        ops.int8_linear(x[:1, :1].expand(1, 132105), weight[:, :1].expand(8, 132105), scales)
    if not manifest.variants("int8_linear_tma"):
        with pytest.raises(MissError, match=f"no config .BM=128, BN=256. .* {manifest.cell} wheel"):
            ops.int8_linear(x, weight, scales, config={"BM": 128, "BN": 256})


def test_conv2d_and_group_norm(x):
    image = x.view(1, 8, 8, 16).movedim(3, 1)
    weight = x.new_zeros(16, 3, 3, 16).movedim(3, 1)
    with pytest.raises(LaunchError, match=r"weight is torch\.float16"):
        ops.conv2d(image, weight.half())
    with pytest.raises(LaunchError, match=r"weight has strides .*torch\.channels_last"):
        ops.conv2d(image, weight.contiguous())
    with pytest.raises(UnsupportedError, match="the weight is 2 x 2"):
        ops.conv2d(image, weight[:, :, 1:, 1:])
    with pytest.raises(UnsupportedError, match="stride is 3"):
        ops.conv2d(image, weight, stride=3)
    with pytest.raises(LaunchError, match="num_groups must divide"):
        ops.group_norm(image, 5)
    for call in (
        lambda out: ops.conv2d(image, weight, padding=1, out=out),
        lambda out: ops.group_norm(image, 4, out=out),
    ):
        with pytest.raises(LaunchError, match=r"out is torch\.float16"):
            call(image.half())
        with pytest.raises(LaunchError, match=r"out has strides .*channels last"):
            call(image.contiguous())


def test_quant_matvec(x):
    blocks = x.new_zeros(5, 145, dtype=torch.uint8)
    with pytest.raises(UnsupportedError, match="Those built are Q8_0, Q4_K"):
        ops.quant_matvec(x, blocks, "Q2_K")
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
