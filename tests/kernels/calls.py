"""One small call of each op, as a function of x, for the tests that treat all ops alike."""

import torch

from strata_kernels import ops
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant

SHAPE = (4, 256)  # of x, and of each `out`
WITH_OUT = ("linear", "nvfp4_linear", "quant_matvec", "rms_norm")
WITH_CONFIG = ("attention", "linear", "nvfp4_linear", "rms_norm")


def make_call(op, dtype, device):
    weight = (torch.randn(256, 256) / 16).to(device, dtype)
    cache = torch.randn(1, 1, 300, 64).to(device, dtype)
    codes, scales = (tensor.to(device) for tensor in nvfp4.random_weight(256, 256))
    blocks = quant.random_weight(256, 256, "Q4_K").to(device)
    return {
        "attention": lambda x, **kw: ops.attention(x.view(-1, 1, 1, 64)[:1], cache, cache, causal=True, **kw),
        "linear": lambda x, **kw: ops.linear(x, weight, weight[0], **kw),
        "nvfp4_linear": lambda x, **kw: ops.nvfp4_linear(x, codes, scales, 1e-4, **kw),
        "quant_matvec": lambda x, **kw: ops.quant_matvec(x, blocks, "Q4_K", **kw),
        "rms_norm": lambda x, **kw: ops.rms_norm(x, (256,), weight[0], 1e-6, **kw),
    }[op]
