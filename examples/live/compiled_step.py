"""Training steps under torch.compile, beside eager ones. Nothing here knows of strata-kernels.

strata-kernels run -- python compiled_step.py
strata-build verify --live --arch sm61,sm75 -- python compiled_step.py
"""

import copy

import torch
from torch import nn


def step(model, tokens):
    """The embedding's gradient is summed by atomics, which plain Triton cannot compile for Pascal."""
    with torch.autocast("cuda", torch.float16):
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
    return loss.detach()


torch.manual_seed(0)
layers = nn.Embedding(512, 128), nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 512)
eager = nn.Sequential(*layers).cuda()
twin = copy.deepcopy(eager)
batch = torch.randint(512, (8, 64)).cuda()
losses = step(eager, batch), step(torch.compile(twin), batch)
pairs = zip(eager.parameters(), twin.parameters(), strict=True)
error = max(float((ours.grad - theirs.grad).norm() / theirs.grad.norm()) for theirs, ours in pairs)
print(f"loss: {losses[0]:.4f} eager, {losses[1]:.4f} compiled")
print(f"largest relative difference in a gradient: {error:.1e}")
