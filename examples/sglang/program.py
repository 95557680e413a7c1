"""Two of SGLang's `load_jit` kernels. Each is built in a new folder, from a source that names a header by its path."""

import os

import torch
from sglang.kernels.ops.activation.activation import silu_and_mul
from sglang.kernels.ops.layernorm.norm import rmsnorm


def run() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each result, with torch's."""
    torch.manual_seed(0)
    x = torch.randn(33, 4096, dtype=torch.half, device="cuda")
    weight = torch.rand(4096, dtype=torch.half, device="cuda")
    normed = torch.empty_like(x)
    rmsnorm(x, weight, normed, 1e-6)
    gate, up = x.float().chunk(2, -1)
    return [
        (normed, torch.nn.functional.rms_norm(x.float(), (4096,), weight.float(), 1e-6)),
        (silu_and_mul(x), torch.nn.functional.silu(gate) * up),
    ]


if __name__ == "__main__":
    results = run()
    if os.environ.get("STRATA_RECORDING") != "no-gpu":
        for ours, plain in results:
            torch.testing.assert_close(ours.float(), plain, atol=2e-3, rtol=2e-3)
        print("ok")
