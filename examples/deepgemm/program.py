"""DeepGEMM's bf16 and fp8 products. Its C++ code runs nvcc and cuobjdump, and asks the driver, so it needs a Hopper."""

import deep_gemm
import torch
from deep_gemm.utils import per_block_cast_to_fp8, per_token_cast_to_fp8


def run() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each result, with torch's."""
    torch.manual_seed(0)
    x = torch.randn(128, 1024, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(2048, 1024, dtype=torch.bfloat16, device="cuda") / 32
    wide, narrow = torch.empty(2, 128, 2048, dtype=torch.bfloat16, device="cuda")
    deep_gemm.bf16_gemm_nt(x, weight, wide)
    deep_gemm.fp8_gemm_nt(per_token_cast_to_fp8(x, False), per_block_cast_to_fp8(weight, False), narrow)
    plain = x.float() @ weight.float().T
    return [(wide, plain), (narrow, plain)]


if __name__ == "__main__":
    for ours, plain in run():
        torch.testing.assert_close(ours.float(), plain, atol=0.25, rtol=0.05)
    print("ok")
