"""Times attention's forward pass, and both passes together, beside each of torch's kernels in the same run.

    python benchmarks/attention_training.py
    STRATA_KERNELS_AS=sm75 python benchmarks/attention_training.py

Times are GPU time, measured as in ops.py. A replayed arch's times rank code paths; they are not that arch's own.
"""

import functools
import statistics

import torch
from op_cases import BACKENDS, Function, randn, sdpa

import strata_kernels
from ops import seconds
from strata_kernels import ops

HEADS = 16
SHAPES = (1, 2048, True), (4, 2048, True), (4, 1024, False)  # the batch, the length, and whether it is causal


def both_passes(function: Function, *tensors: torch.Tensor) -> torch.Tensor:
    *inputs, gradient = tensors
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, gradient)[0]


def compare(functions: dict[str, Function], inputs: tuple[torch.Tensor, ...]) -> str:
    ours, *others = (function(*inputs).float() for function in functions.values())
    assert all((ours - each).norm() < 0.02 * each.norm() for each in others), "a wrong result's time would mean nothing"
    rounds = [{name: seconds(function, inputs) for name, function in functions.items()} for _ in range(3)]
    times = {name: statistics.median(each[name] for each in rounds) for name in functions}
    own = times.pop("ours")
    return f"{own * 1e6:5.0f} us, " + ", ".join(f"{name} {time / own:.2f}x" for name, time in times.items())


def main() -> None:
    selection = strata_kernels.load("strata-kernels").selection()
    print(f"{selection.cell}, {selection.level}, on {selection.device}. Each peer's time is given over ours.")
    peers = ["memory-efficient"] if selection.replayed else list(BACKENDS)
    for dtype, shapes in (torch.float16, SHAPES), (torch.bfloat16, SHAPES[:1]):
        for dim in 64, 128:
            for batch, length, causal in shapes:
                tensors = tuple(randn(batch, HEADS, length, dim, dtype=dtype) for _ in range(4))
                forward: dict[str, Function] = {"ours": functools.partial(ops.attention, causal=causal)}
                forward |= {name: functools.partial(sdpa, BACKENDS[name], causal) for name in peers}
                both: dict[str, Function] = {
                    name: functools.partial(both_passes, each) for name, each in forward.items()
                }
                case = f"{'causal' if causal else 'full':6} {batch} x {HEADS} x {length} x {dim:3} {dtype}"
                print(f"{case}: forward {compare(forward, tensors[:3])}; both {compare(both, tensors)}", flush=True)


if __name__ == "__main__":
    main()
