"""A program that knows only flash-attn. It trains a small model, and then decodes with a KV cache.

python -c "import strata_kernels.flash_attn as f, runpy; f.install(); runpy.run_path('written_for_flash_attn.py')"
"""

from importlib.metadata import version

import torch
from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache
from flash_attn.bert_padding import pad_input, unpad_input
from packaging.version import Version

assert Version(version("flash_attn")) >= Version("2.6")
torch.manual_seed(0)
BATCH, LENGTH, HEADS, DIM = 3, 40, 2, 64
projection = torch.nn.Linear(HEADS * DIM, 3 * HEADS * DIM).cuda()
x = torch.randn(BATCH, LENGTH, HEADS * DIM, device="cuda")
present = torch.arange(LENGTH, device="cuda") < torch.tensor([[40], [9], [23]], device="cuda")
optimizer = torch.optim.Adam(projection.parameters(), 3e-3)

losses = []
for _ in range(10):
    tokens, indices, offsets, longest, _ = unpad_input(x, present)
    qkv = projection(tokens).view(-1, 3, HEADS, DIM).half()
    out = flash_attn_varlen_qkvpacked_func(qkv, offsets, longest, dropout_p=0.1, causal=True)
    loss = (pad_input(out.flatten(1), indices, BATCH, LENGTH) - x)[present].square().sum(1).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < 0.8 * losses[0], losses

with torch.no_grad():
    qkv = projection(x).view(BATCH, LENGTH, 3, HEADS, DIM).half()
    whole = flash_attn_qkvpacked_func(qkv, causal=True)
    k_cache, v_cache = torch.zeros(2, BATCH, LENGTH, HEADS, DIM, dtype=torch.half, device="cuda")
    for start, end in (0, 38), (38, 39), (39, 40):
        q, k, v = qkv[:, start:end].unbind(2)
        step = flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=start, causal=True)
        torch.testing.assert_close(step, whole[:, start:end], rtol=5e-3, atol=5e-3)
print(f"The loss fell from {losses[0]:.1f} to {losses[-1]:.1f}, and decoding matches the whole pass.")
