"""gemlite: linear layers with 4-bit, int8 and fp8 weights, for one token, a few and many."""

import torch
from common import randn, run
from gemlite import helper

WIDTH, GROUP = 2048, 128


def step(dtype):
    weight, codes = randn(WIDTH, WIDTH, dtype=dtype, scale=0.02), torch.randint(16, (WIDTH, WIDTH)).to("cuda")
    scales = randn(WIDTH * WIDTH // GROUP, 1, dtype=dtype, scale=0.01)
    four_bits = helper.A16W4_HQQ_INT(dtype=dtype).from_weights(codes.byte(), scales, torch.full_like(scales, 8))
    for tokens in (1, 16, 1024):
        four_bits(randn(tokens, WIDTH, dtype=dtype))
    for kind in (helper.A8W8_int8_dynamic, helper.A8W8_fp8_dynamic):
        kind(dtype=dtype).from_weights(weight)(randn(1024, WIDTH, dtype=dtype))


if __name__ == "__main__":
    run(step)
