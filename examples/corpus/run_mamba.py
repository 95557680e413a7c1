"""mamba-ssm: Mamba-2's chunked scan and gated norm, forward and backward, and its decode step."""

from common import backward, randn, run
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from mamba_ssm.ops.triton.selective_state_update import selective_state_update
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

BATCH, TOKENS, HEADS, HEAD_DIM, STATE, CHUNK = 2, 2048, 16, 64, 128, 256


def step(dtype):
    def tensor(*shape):
        return randn(*shape, dtype=dtype, scale=0.5, grad=True)

    x, dt = tensor(BATCH, TOKENS, HEADS, HEAD_DIM), tensor(BATCH, TOKENS, HEADS)
    b, c = tensor(BATCH, TOKENS, 1, STATE), tensor(BATCH, TOKENS, 1, STATE)
    a, d = (-randn(HEADS).exp()).requires_grad_(), randn(HEADS, grad=True)
    y = mamba_chunk_scan_combined(x, dt, a, b, c, CHUNK, D=d, dt_bias=randn(HEADS) - 3, dt_softplus=True).flatten(2)
    backward(rmsnorm_fn(y, tensor(HEADS * HEAD_DIM), None, z=tensor(*y.shape)))

    state, (token, step_size) = randn(BATCH, HEAD_DIM, STATE), randn(2, BATCH, HEAD_DIM, dtype=dtype)
    decay, skip, (into, out_of) = -randn(HEAD_DIM, STATE).exp(), randn(HEAD_DIM), randn(2, BATCH, STATE, dtype=dtype)
    selective_state_update(state, token, step_size, decay, into, out_of, D=skip, dt_bias=skip, dt_softplus=True)


if __name__ == "__main__":
    run(step)
