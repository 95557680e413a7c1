"""A program that compiles a torch extension as it starts. It knows nothing of strata-kernels."""

from pathlib import Path

import torch
from torch.utils.cpp_extension import load


def softsign(x):
    source = Path(__file__).with_name("softsign.cu")
    return load("softsign", [str(source)], extra_cuda_cflags=["-O3", "-DBLOCK=256"]).softsign(x)


if __name__ == "__main__":
    x = torch.linspace(-4, 4, 1001, device="cuda")
    print("Largest difference from torch:", (softsign(x) - torch.nn.functional.softsign(x)).abs().max().item())
