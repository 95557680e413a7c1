"""fla's gated delta rule with no recording, through live compiles and through plain Triton, as an older arch.

    python benchmarks/live_first_call.py [ARCH]

It needs fla-core. Both sides tune by timing, as on a real card, and both keep their tuning on disk. Each call is in a
fresh process, whose clock starts after its imports, its inputs and its CUDA context. Plain Triton compiles on one core
however many there are, so it is run once, on two, while live compiles run on two others.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

SHAPE = 2, 2048, 8, 128  # batch, tokens, heads, head dim
WARM_RUNS = 3


def measure(side: str, arch: str) -> dict:
    import torch
    import triton.testing

    if side == "plain":
        from plain_replay import replay_plain_triton

        replay_plain_triton(arch)
    else:
        import strata_kernels

        os.environ.update(STRATA_KERNELS_AS=arch, STRATA_KERNELS_TUNE="1")
        strata_kernels.activate()
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    torch.manual_seed(0)
    q, k, v = (torch.nn.functional.normalize(torch.randn(SHAPE, device="cuda"), dim=-1).bfloat16() for _ in range(3))
    decay = torch.nn.functional.logsigmoid(torch.randn(SHAPE[:3], device="cuda") + 2)
    beta = torch.rand(SHAPE[:3], device="cuda").bfloat16()
    torch.cuda.synchronize()

    def call():
        return chunk_gated_delta_rule(q, k, v, decay, beta)[0]

    start = time.perf_counter()
    out = call()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    expected = by_recurrence(*(each[:, :256].float() for each in (q, k, v, decay, beta)))
    error = float((out[:, :256] - expected).norm() / expected.norm())
    assert error < 1e-2, error
    print(f"{side}: {seconds:.3f} s", file=sys.stderr)
    return {
        "seconds": seconds,
        "kernels": triton.testing.do_bench_cudagraph(call, return_mode="median"),
        "error": error,
    }


def by_recurrence(q, k, v, decay, beta):
    import torch

    state = q.new_zeros(SHAPE[0], SHAPE[2], SHAPE[3], SHAPE[3])
    outs = []
    for step in range(q.shape[1]):
        key = k[:, step, :, :, None]
        state = state * decay[:, step, :, None, None].exp()
        state = state + key * ((v[:, step] - (state * key).sum(-2)) * beta[:, step, :, None])[:, :, None]
        outs.append((state * q[:, step, :, :, None]).sum(-2) * SHAPE[3] ** -0.5)
    return torch.stack(outs, 1)


def run(side: str, arch: str, folder: str, cores: list[int]) -> dict:
    env = {"TRITON_CACHE_DIR": f"{folder}/triton", "STRATA_KERNELS_CACHE": f"{folder}/live"}
    env |= {"CUDA_CACHE_PATH": f"{folder}/driver", "TRITON_CACHE_AUTOTUNING": "1"}
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, __file__, arch, side]
    return json.loads(subprocess.check_output(command, env=os.environ | env).splitlines()[-1])


def main(arch: str) -> None:
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as top, ThreadPoolExecutor(2) as pool:
        on_all = run("live", arch, f"{top}/live", cores)
        print(f"First call, live on {len(cores)} cores: {on_all['seconds']:.1f} s", flush=True)
        on_two = pool.submit(run, "live", arch, f"{top}/two", cores[2:4])
        peer = run("plain", arch, f"{top}/plain", cores[:2])["seconds"]
        print(f"First call, live on 2 cores: {on_two.result()['seconds']:.1f} s")
        ratios = f"{peer / on_all['seconds']:.2f} and {peer / on_two.result()['seconds']:.2f}"
        print(f"First call, plain Triton: {peer:.1f} s, which is {ratios} times as long", flush=True)
        warm = [[run(side, arch, f"{top}/{side}", cores) for side in ("plain", "live")] for _ in range(WARM_RUNS)]
    for title, figure, scale in (("A later process", "seconds", 1000), ("Its kernels", "kernels", 1)):
        plain, live = (scale * statistics.median(row[figure] for row in side) for side in zip(*warm, strict=True))
        print(f"{title}: plain Triton {plain:.3f} ms, live {live:.3f} ms, {plain / live:.1f} times")
    print(f"Error against fp32: plain Triton {warm[0][0]['error']:.1e}, live {warm[0][1]['error']:.1e}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(measure(sys.argv[2], sys.argv[1])))
    else:
        main(sys.argv[1] if sys.argv[1:] else "sm75")
