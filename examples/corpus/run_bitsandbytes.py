"""bitsandbytes' Triton back end: 4-bit and 8-bit quantization, and Adam."""

import torch
from bitsandbytes.backends.triton import ops
from bitsandbytes.functional import create_dynamic_map
from common import randn, run

SHAPE, BLOCK = (512, 1024), 256
ADAM = {"beta1": 0.9, "beta2": 0.999, "beta3": 0.0, "alpha": 0.0, "eps": 1e-8, "step": 1, "lr": 1e-3}


def step(dtype):
    weight, gradient = randn(2, *SHAPE, dtype=dtype)
    signed, unsigned = (create_dynamic_map(signed=signed).to("cuda") for signed in (True, False))
    ops.dequantize_blockwise(*ops.quantize_blockwise(weight, signed, BLOCK), signed, BLOCK, dtype)
    for kind in ("nf4", "fp4"):
        ops.dequantize_4bit(*ops.quantize_4bit(weight, 64, kind, torch.uint8), 64, kind, SHAPE, dtype)

    states, peaks = torch.zeros(2, *SHAPE, device="cuda"), torch.zeros(2, weight.numel() // BLOCK, device="cuda")
    ops.optimizer_update_32bit("adam", gradient, weight, *states, None, 0, 0, **ADAM, weight_decay=0.0, gnorm_scale=1.0)
    tables = {"qmap1": signed, "qmap2": unsigned, "absmax1": peaks[0], "absmax2": peaks[1]}
    ops.optimizer_update_8bit_blockwise("adam", gradient, weight, *states.byte(), **ADAM, **tables)


if __name__ == "__main__":
    run(step)
