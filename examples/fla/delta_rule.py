"""Runs fla-core's chunked gated delta rule forward and backward in fp16, and prints figures of each result as JSON.

Nothing here knows of strata-kernels.
"""

import json
import os
import sys

import torch
from fla.ops.common import chunk_o
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch.nn import functional

BATCH, LENGTH, HEADS, HEAD_DIM = 2, 256, 4, 64

# On Hopper, fla refuses this backward pass if the installed Triton is 3.4 to 3.7.0, which can miscompile it. That says
# nothing of a wheel, which another Triton or ptxas may have built.
if os.environ.get("IGNORE_INSTALLED_TRITON"):
    chunk_o.TRITON_ABOVE_3_7_1 = True


def token_by_token(q, k, v, decay, beta):
    """The same rule as a plain recurrence."""
    state, outputs = q.new_zeros(BATCH, HEADS, HEAD_DIM, HEAD_DIM), []
    for t in range(LENGTH):
        state = state * decay[:, t, :, None, None].exp()
        correction = (v[:, t] - (k[:, t, :, :, None] * state).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * correction[:, :, None]
        outputs.append((q[:, t, :, :, None] * state).sum(-2) * HEAD_DIM**-0.5)
    return torch.stack(outputs, 1), state


def make_step(rule=chunk_gated_delta_rule, dtype=None):
    torch.manual_seed(0)
    shape = (BATCH, LENGTH, HEADS, HEAD_DIM)
    q, k = (functional.normalize(torch.randn(shape), dim=-1).half() for _ in range(2))
    v, upstream, probe = (torch.randn(shape).half() for _ in range(3))
    decay, beta = functional.logsigmoid(torch.randn(shape[:3]) + 2), torch.rand(shape[:3]).half()
    inputs = [tensor.to("cuda", dtype).requires_grad_() for tensor in (q, k, v, decay, beta)]
    upstream, probe = upstream.to("cuda"), probe.to("cuda").float().flatten()

    def step():
        output, _ = rule(*inputs)
        results = [
            result.float().flatten() for result in (output, *torch.autograd.grad(output, inputs, upstream.to(output)))
        ]
        # A norm checks the size of a result, and its distance from a fixed vector checks where the values are.
        shifted = [result - probe[: len(result)] * result.std() for result in results]
        return [vector.norm().item() for vector in (*results, *shifted)]

    return step


if __name__ == "__main__":
    step = make_step(token_by_token, torch.float64) if "--reference" in sys.argv else make_step()
    print(json.dumps(step()))
