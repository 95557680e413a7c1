"""Times the shipped ops beside their peers in torch, on the same inputs in the same run.

    python benchmarks/ops.py [--only attention] [--json FILE]
    STRATA_KERNELS_AS=sm75 python benchmarks/ops.py

Each figure is GPU time: the median over replays of a CUDA graph that cycles through enough copies of the inputs to
overflow L2. Ours and the peers take turns, so that a drifting clock affects all. Memory-bound ops are also given as a
share of a device-to-device copy's bandwidth. A replayed arch's times rank code paths; they are not that arch's own.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import strata_kernels
from strata_kernels import ops
from strata_kernels.ops._nvfp4_linear import reference as nvfp4
from strata_kernels.ops._quant_matvec import reference as quant
from strata_kernels.ops._timing import gpu_seconds

Function = Callable[..., torch.Tensor]
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "memory-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


class Case(NamedTuple):
    name: str
    inputs: tuple[torch.Tensor, ...]
    ours: Function
    peers: dict[str, Function]
    flops: float = 0  # 0 for a memory-bound case
    peer_inputs: tuple[torch.Tensor, ...] | None = None


def randn(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def sdpa(backend: SDPBackend, causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def attention_case(
    batch: int, heads: int, kv_heads: int, queries: int, keys: int, dim: int, causal: bool, dtype: torch.dtype
) -> Case:
    inputs = tuple(randn(batch, *shape, dim, dtype=dtype) for shape in ((heads, queries), *[(kv_heads, keys)] * 2))
    kind = "decode" if queries == 1 else "causal" if causal else "full"
    name = f"{kind} {batch} x {heads}/{kv_heads} x {keys} x {dim}" + " bf16" * (dtype == torch.bfloat16)
    peers: dict[str, Function] = {key: functools.partial(sdpa, backend, causal) for key, backend in BACKENDS.items()}
    flops = 0 if queries == 1 else 4 * batch * heads * queries * keys * dim / (1 + causal)
    return Case(name, inputs, functools.partial(ops.attention, causal=causal), peers, flops)


def attention_cases() -> Iterator[Case]:
    yield attention_case(1, 16, 16, 2048, 2048, 128, True, torch.float16)
    yield attention_case(1, 16, 16, 2048, 2048, 128, True, torch.bfloat16)
    yield attention_case(1, 16, 16, 2048, 2048, 64, True, torch.float16)
    yield attention_case(1, 16, 16, 2048, 2048, 256, True, torch.float16)
    yield attention_case(2, 32, 8, 4096, 4096, 128, True, torch.float16)
    yield attention_case(2, 16, 16, 4096, 4096, 128, False, torch.float16)
    yield attention_case(1, 32, 8, 1, 32768, 128, False, torch.float16)
    yield attention_case(16, 32, 8, 1, 4096, 128, False, torch.float16)


def linear_cases() -> Iterator[Case]:
    for rows, columns, dtype in (
        (4096, 4096, torch.float16),
        (4096, 4096, torch.bfloat16),
        (128, 4096, torch.float16),
        (1, 4096, torch.float16),
        (1, 14336, torch.float16),
    ):
        name = f"{rows} x {columns} x 4096" + " bf16" * (dtype == torch.bfloat16)
        inputs = randn(rows, 4096, dtype=dtype), randn(columns, 4096, dtype=dtype)
        yield Case(name, inputs, ops.linear, {"cuBLAS": F.linear}, 2 * rows * columns * 4096 * (rows > 1))


def rms_norm_cases() -> Iterator[Case]:
    for rows, columns in ((16384, 4096), (8192, 8192), (32768, 2048), (524288, 128)):
        inputs = randn(rows, columns), randn(columns)
        peers: dict[str, Function] = {"torch": lambda x, weight: F.rms_norm(x, weight.shape, weight)}
        yield Case(f"{rows} x {columns}", inputs, lambda x, weight: ops.rms_norm(x, weight.shape, weight), peers)


def quant_matvec_cases() -> Iterator[Case]:
    for quant_type in ("Q8_0", "Q4_K"):
        for tokens, rows, columns in ((1, 4096, 4096), (1, 14336, 4096), (1, 28672, 8192), (8, 14336, 4096)):
            x, weight = randn(tokens, columns), quant.random_weight(1024, columns, quant_type).cuda()
            dense = quant.dequantize(weight, quant_type).half().repeat(rows // 1024, 1)
            ours = functools.partial(ops.quant_matvec, quant_type=quant_type)
            name = f"{quant_type} {tokens} x {rows} x {columns}"
            yield Case(name, (x, weight.repeat(rows // 1024, 1)), ours, {"cuBLAS fp16": F.linear}, 0, (x, dense))


def nvfp4_linear_cases() -> Iterator[Case]:
    for rows, columns in ((1, 14336), (4096, 4096)):
        x, (codes, scales) = randn(rows, 4096), (part.cuda() for part in nvfp4.random_weight(columns, 4096))
        dense = (nvfp4.dequantize(codes, scales) / 1024).half()
        ours = functools.partial(ops.nvfp4_linear, tensor_scale=1 / 1024)
        flops = 2 * rows * columns * 4096 * (rows > 1)
        yield Case(f"{rows} x {columns} x 4096", (x, codes, scales), ours, {"cuBLAS fp16": F.linear}, flops, (x, dense))


CASES = {
    "attention": attention_cases,
    "linear": linear_cases,
    "rms_norm": rms_norm_cases,
    "quant_matvec": quant_matvec_cases,
    "nvfp4_linear": nvfp4_linear_cases,
}


def seconds(function: Function, inputs: tuple[torch.Tensor, ...]) -> float:
    cache = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    copies = [[tensor.clone() for tensor in inputs] for _ in range(1 + 4 * cache // sum(t.nbytes for t in inputs))]
    return gpu_seconds([functools.partial(function, *copy) for copy in copies] * (1 + 7 // len(copies)), repeats=5)


def copy_bandwidth() -> float:
    """Bytes read and written a second. Not in a graph, which would hand the copy to a slower engine."""
    source = randn(2**29)
    target = torch.empty_like(source)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return float(2 * source.nbytes / milliseconds * 1000)


def measure(op: str, case: Case, bandwidth: float) -> dict[str, Any]:
    result = case.ours(*case.inputs)
    runners = {"ours": (case.ours, case.inputs)}
    for name, peer in case.peers.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = peer(*(case.peer_inputs or case.inputs))
        except RuntimeError:  # this backend lacks the case or the GPU
            continue
        if not (difference := (result.float() - theirs.float()).norm() / theirs.float().norm()) < 0.02:
            sys.exit(f"{op} {case.name} differs from {name} by {difference:.1e}, so its time would mean nothing.")
        runners[name] = peer, case.peer_inputs or case.inputs
    rounds = [{name: seconds(*runner) for name, runner in runners.items()} for _ in range(3)]
    times = {name: statistics.median(timed[name] for timed in rounds) for name in runners}
    moved = result.nbytes + sum(tensor.nbytes for tensor in case.inputs)
    return {
        "op": op,
        "case": case.name,
        "microseconds": {name: time * 1e6 for name, time in times.items()},
        "tflops": case.flops / times["ours"] / 1e12 if case.flops else None,
        "of_copy": None if case.flops else moved / times["ours"] / bandwidth,
    }


def show(row: dict[str, Any]) -> str:
    (_, ours), *peers = row["microseconds"].items()
    rate = f"{row['tflops']:.0f} TFLOP/s" if row["tflops"] else f"{row['of_copy']:.0%} of memory bandwidth"
    beside = ", ".join(f"{name} {time:.1f} ({ours / time:.2f}x)" for name, time in peers)
    return f"{row['op']:13}{row['case']:37}{ours:8.1f} us {rate:>13}  {beside}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="OP")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()

    selection, bandwidth = strata_kernels.load("strata-kernels").selection(), copy_bandwidth()
    level = selection.level + " (a proxy)" * selection.replayed
    print(f"{selection.cell}, {level}, on {selection.device}; torch {torch.__version__}")
    print(f"Copy: {bandwidth / 1e9:.0f} GB/s. In brackets, our time over the peer's.")
    rows = []
    for op in args.only:
        for case in CASES[op]():
            rows.append(measure(op, case, bandwidth))
            print(show(rows[-1]), flush=True)
    if args.json:
        setting = {"cell": selection.cell.name, "level": selection.level, "gpu": selection.device.name}
        args.json.write_text(json.dumps(setting | {"copy_bandwidth": bandwidth, "results": rows}, indent=2) + "\n")


if __name__ == "__main__":
    main()
