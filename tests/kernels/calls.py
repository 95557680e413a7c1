"""One small call of each op, as a function of x, for the tests that treat all ops alike."""

import torch

from strata_kernels import ops
from strata_kernels.ops._int8_linear import reference as int8
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant

SHAPE = (4, 256)  # of x, and of each `out`
WITH_MATRIX_OUT = ("int8_linear", "linear", "nvfp4_linear", "quant_linear", "quant_matvec", "rms_norm")
WITH_OUT = (*WITH_MATRIX_OUT, "conv2d", "group_norm")
WITH_X = (*WITH_OUT, "attention", "paged_attention")
WITHOUT_GRADIENT = ("conv2d", "group_norm", "paged_attention")
WITH_CONFIG = ("attention", "conv2d", "int8_linear", "linear", "nvfp4_linear", "paged_attention", "rms_norm")
WITH_WORKSPACE = tuple(op for op in WITH_OUT if f"{op}_workspace_size" in ops.__all__)


def make_call(op, dtype, device):
    weight = (torch.randn(256, 256) / 16).to(device, dtype)
    cache = torch.randn(1, 1, 320, 64).to(device, dtype)
    pages = cache.view(20, 16, 1, 64)
    table = torch.randperm(20).int().to(device)[None]
    lengths = torch.tensor([300], dtype=torch.int32, device=device)
    codes, scales = (tensor.to(device) for tensor in nvfp4.random_weight(256, 256))
    narrow = [tensor.to(device) for tensor in int8.random_weight(256, 256)]
    blocks = quant.random_weight(256, 256, "Q4_K").to(device)

    def conv2d(x, out=None, **kw):
        image = None if out is None else out[..., None, None]
        return ops.conv2d(x[..., None, None], weight[..., None, None], out=image, **kw).flatten(1)

    return {
        "attention": lambda x, **kw: ops.attention(x.view(-1, 1, 1, 64)[:1], cache, cache, causal=True, **kw),
        "conv2d": conv2d,
        "group_norm": lambda x, **kw: ops.group_norm(x, 4, weight[0], weight[1], silu=True, **kw),
        "int8_linear": lambda x, **kw: ops.int8_linear(x, *narrow, weight[0], **kw),
        "linear": lambda x, **kw: ops.linear(x, weight, weight[0], **kw),
        "nvfp4_linear": lambda x, **kw: ops.nvfp4_linear(x, codes, scales, 1e-4, **kw),
        "paged_attention": lambda x, **kw: ops.paged_attention(
            x.view(-1, 1, 1, 64)[:1], pages, pages, table, lengths, **kw
        ),
        "quant_linear": lambda x, **kw: ops.quant_linear(x, blocks, "Q4_K", **kw),
        "quant_matvec": lambda x, **kw: ops.quant_matvec(x, blocks, "Q4_K", **kw),
        "rms_norm": lambda x, **kw: ops.rms_norm(x, (256,), weight[0], 1e-6, **kw),
    }[op]
