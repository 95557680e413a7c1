"""liger-kernel: norms, activations, rotary embeddings and losses, forward and backward."""

import torch
from common import backward, randn, run
from liger_kernel.transformers import functional as liger

TOKENS, WIDTH, HEADS, VOCABULARY = 512, 1024, 8, 4096


def step(dtype):
    def tensor(*shape):
        return randn(*shape, dtype=dtype, grad=True)

    x, y, weight, bias = tensor(TOKENS, WIDTH), tensor(TOKENS, WIDTH), tensor(WIDTH), tensor(WIDTH)
    backward(liger.liger_rms_norm(x, weight, 1e-6))
    backward(liger.liger_layer_norm(x, weight, bias, 1e-6))
    backward(liger.liger_swiglu(x * 1, y * 1))
    backward(liger.liger_geglu(x * 1, y * 1))
    backward(liger.liger_softmax(x))
    q, k = (tensor(1, TOKENS, HEADS, 128).transpose(1, 2) * 1 for _ in range(2))
    backward(sum(liger.liger_rope(q, k, *randn(2, 1, TOKENS, 128, dtype=dtype))))

    labels = torch.randint(VOCABULARY, (TOKENS,)).to("cuda")
    backward(liger.liger_cross_entropy(tensor(TOKENS, VOCABULARY) * 1, labels, softcap=30.0))
    backward(liger.liger_kl_div(x.log_softmax(-1), y.detach().softmax(-1)))
    backward(liger.liger_jsd(x.log_softmax(-1), y.detach().log_softmax(-1)))


if __name__ == "__main__":
    run(step)
