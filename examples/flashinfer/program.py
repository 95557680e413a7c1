"""FlashInfer's attention for one decoded token. Its JIT writes the sources, and has ninja run nvcc and c++."""

import os

import flashinfer
import torch


def run() -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each result, with torch's."""
    torch.manual_seed(0)
    q = torch.randn(8, 128, dtype=torch.half, device="cuda")
    k, v = torch.randn(2, 500, 8, 128, dtype=torch.half, device="cuda")
    weights = torch.softmax(torch.einsum("hd,nhd->hn", q.float(), k.float()) / 128**0.5, -1)
    attended = flashinfer.single_decode_with_kv_cache(q, k, v)
    return [(attended, torch.einsum("hn,nhd->hd", weights, v.float()))]


if __name__ == "__main__":
    results = run()
    if os.environ.get("STRATA_RECORDING") != "no-gpu":
        for ours, plain in results:
            torch.testing.assert_close(ours.float(), plain, atol=2e-3, rtol=2e-3)
        print("ok")
