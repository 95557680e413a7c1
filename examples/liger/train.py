"""Trains a small seeded Llama for a few steps with liger-kernel's layers, and prints its losses as JSON.

Nothing here knows of strata-kernels.
"""

import json

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

STEPS, BATCH, LENGTH, VOCABULARY = 6, 4, 64, 2048


def make_step():
    apply_liger_kernel_to_llama()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to("cuda").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).to("cuda")

    def step():
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return [loss.item()]

    return step


if __name__ == "__main__":
    step = make_step()
    print(json.dumps([value for _ in range(STEPS) for value in step()]))
