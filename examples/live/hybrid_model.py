"""A small Qwen3-Next, whose linear attention transformers takes from fla. Nothing here knows of strata-kernels.

strata-kernels run -- python hybrid_model.py
strata-build verify --live --arch sm61,sm75 -- python hybrid_model.py
"""

import torch
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

config = Qwen3NextConfig(
    vocab_size=1024,
    hidden_size=256,
    intermediate_size=512,
    layer_types=["linear_attention", "full_attention"],
    num_hidden_layers=2,
    mlp_only_layers=[0, 1],
    head_dim=64,
    num_attention_heads=4,
    linear_key_head_dim=64,
    linear_value_head_dim=64,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
)
torch.manual_seed(0)
model = Qwen3NextForCausalLM(config).to("cuda", torch.bfloat16).eval()
prompt = torch.randint(config.vocab_size, (2, 200)).cuda()
with torch.no_grad():
    first = model(prompt, use_cache=True)
    second = model(prompt[:, :1], past_key_values=first.past_key_values)
print("logits:", float(first.logits.float().norm()), float(second.logits.float().norm()))
