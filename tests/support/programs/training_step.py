"""A small language model's compiled forward pass, backward pass and optimizer step, beside eager ones."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 64)
        self.norm = nn.LayerNorm(64)
        self.qkv = nn.Linear(64, 192)
        self.head = nn.Linear(64, 100)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).view(2, 16, 3, 2, 32).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(2, 16, 64)
        return F.cross_entropy(self.head(F.gelu(x)).flatten(0, 1), tokens.flatten())


def train(model, tokens, wrap):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    forward, step = wrap(model), wrap(optimizer.step)
    for _ in range(4):
        with torch.autocast("cuda", torch.half):
            loss = forward(tokens)
        loss.backward()
        step()
        optimizer.zero_grad()
    return loss.item()


torch.manual_seed(0)
model = Model().cuda()
tokens = torch.randint(100, (2, 16), device="cuda")
ours, eager = train(copy.deepcopy(model), tokens, torch.compile), train(model, tokens, lambda function: function)
print("wrong:", [] if abs(ours - eager) < 0.01 * eager else [ours, eager])
print("graphs generated:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"])
