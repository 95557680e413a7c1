"""fla-core: the chunked gated delta rule, forward and backward, and its recurrent form."""

import torch
from common import backward, randn, run
from fla.ops.common import chunk_o
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

SHAPE = 2, 2048, 8, 64  # batch, tokens, heads, head dim

# On Hopper, fla refuses its backward pass under a Triton that has a bug which the build avoids.
chunk_o.TRITON_ABOVE_3_7_1 = True


def step(dtype):
    q, k, v = (randn(*SHAPE, dtype=dtype, scale=0.1, grad=True) for _ in range(3))
    decay = torch.nn.functional.logsigmoid(randn(*SHAPE[:3]) + 2).requires_grad_()
    beta = randn(*SHAPE[:3], dtype=dtype).sigmoid().requires_grad_()
    backward(chunk_gated_delta_rule(q, k, v, decay, beta)[0])
    with torch.no_grad():
        fused_recurrent_gated_delta_rule(*(each[:, :16].contiguous() for each in (q, k, v, decay)), beta=beta[:, :16])


if __name__ == "__main__":
    run(step)
