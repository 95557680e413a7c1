"""sageattention: attention whose scores are int8 products."""

from common import randn, run
from sageattention import sageattn


def step(dtype):
    for head_dim, causal in ((64, False), (128, True)):
        sageattn(*randn(3, 1, 16, 2048, head_dim, dtype=dtype), is_causal=causal)


if __name__ == "__main__":
    run(step)
