"""One training step through liger-kernel's norm, RoPE, SwiGLU and loss, at the sizes of real models.

    python layers.py [MODEL ...]

Nothing here knows of strata-kernels.
"""

import itertools
import sys
from typing import NamedTuple

import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction


class Model(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    vocabulary: int


RECORDED = {"llama-3.2-1b": Model(2048, 8192, 32, 8, 128256), "llama-3-8b": Model(4096, 14336, 32, 8, 128256)}
OTHERS = {
    "qwen2.5-0.5b": Model(896, 4864, 14, 2, 151936),
    "qwen2.5-7b": Model(3584, 18944, 28, 4, 152064),
    "tinyllama": Model(2048, 5632, 32, 4, 32000),
    "llama-2-7b": Model(4096, 11008, 32, 32, 32000),
}
DTYPES = torch.float16, torch.bfloat16
# Each set of models has its own batch sizes and lengths.
RECORDED_BATCHES = (1, 64), (2, 32)
OTHER_BATCHES = (1, 64), (2, 40), (3, 17), (8, 16)


def step(model, dtype, batch, length):
    def tensor(*shape):
        return torch.empty(shape, dtype=dtype, device="cuda").normal_().requires_grad_()

    def backward(*outputs):
        torch.autograd.backward(outputs, [torch.ones_like(each) for each in outputs])

    head = model.hidden // model.heads
    backward(LigerRMSNormFunction.apply(tensor(batch, length, model.hidden), tensor(model.hidden), 1e-6))
    q, k = (tensor(batch, length, heads, head).clone().transpose(1, 2) for heads in (model.heads, model.key_heads))
    cos, sin = (tensor(1, length, head).detach() for _ in range(2))
    backward(*LigerRopeFunction.apply(q, k, cos, sin))
    backward(LigerSiLUMulFunction.apply(*(tensor(batch, length, model.intermediate) for _ in range(2))))
    targets = torch.randint(model.vocabulary, (batch * length,)).to("cuda")
    loss = LigerCrossEntropyFunction.apply(tensor(batch * length, model.vocabulary).clone(), targets, None)[0]
    (0.5 * loss).backward()


def steps(names):
    for name in names:
        batches = RECORDED_BATCHES if name in RECORDED else OTHER_BATCHES
        for dtype, sizes in itertools.product(DTYPES, batches):
            yield (RECORDED | OTHERS)[name], dtype, *sizes


if __name__ == "__main__":
    for arguments in steps(sys.argv[1:] or RECORDED):
        step(*arguments)
