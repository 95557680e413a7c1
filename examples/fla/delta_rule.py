"""Runs fla-core's chunked gated delta rule forward and backward in fp16, and prints figures of each result as JSON.

Nothing here knows of strata-kernels.
"""

import json

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch.nn import functional

BATCH, LENGTH, HEADS, HEAD_DIM = 2, 256, 4, 64


def make_step():
    torch.manual_seed(0)
    shape = (BATCH, LENGTH, HEADS, HEAD_DIM)
    q, k = (functional.normalize(torch.randn(shape), dim=-1).half() for _ in range(2))
    v, upstream, probe = (torch.randn(shape).half() for _ in range(3))
    decay, beta = functional.logsigmoid(torch.randn(shape[:3]) + 2), torch.rand(shape[:3]).half()
    inputs = [tensor.to("cuda").requires_grad_() for tensor in (q, k, v, decay, beta)]
    upstream, probe = upstream.to("cuda"), probe.to("cuda").float().flatten()

    def step():
        output, _ = chunk_gated_delta_rule(*inputs)
        results = [result.float().flatten() for result in (output, *torch.autograd.grad(output, inputs, upstream))]
        # A norm checks the size of a result, and its distance from a fixed vector checks where the values are.
        shifted = [result - probe[: len(result)] * result.std() for result in results]
        return [vector.norm().item() for vector in (*results, *shifted)]

    return step


if __name__ == "__main__":
    print(json.dumps(make_step()()))
