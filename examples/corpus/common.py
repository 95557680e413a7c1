"""What the workloads share. Nothing in them knows of strata-kernels."""

import sys

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def randn(*shape, dtype=torch.float32, scale=1.0, grad=False):
    """Drawn on the CPU, so that it is the same with and without a GPU."""
    return (torch.randn(shape) * scale).to("cuda", dtype).requires_grad_(grad)


def backward(output):
    output.backward(randn(*output.shape, dtype=output.dtype))


def run(step):
    """In each dtype, or in those that the command line names."""
    for name in sys.argv[1:] or DTYPES:
        torch.manual_seed(0)
        step(DTYPES[name])
