"""What Turing gains from an older Triton: the shipped sm75 kernels beside the same source built by the current one.

    python benchmarks/ops_current_triton.py build dist                 no GPU; writes a wheel with many tiles
    pip install --find-links dist ops-current-triton-sm75-cu12
    STRATA_KERNELS_AS=sm75 python benchmarks/ops_current_triton.py run

The current Triton has no tensor-core path for sm75. Each of its tiles is timed and checked, and the best is the peer.
"""

import argparse
import functools
import json
import math
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import strata_kernels
from strata_kernels import ops
from strata_matrix import CURRENT_TRITON

PROJECT = "ops-current-triton"
SIZE, HEADS, LENGTH, DIM = 4096, 16, 2048, 128
CONSTANTS = {"linear": {"BATCH": "large"}, "attention": {"HEAD_DIM": DIM, "DECODE": False}}
TILES = {
    "linear": (
        ("BM", "BN", "BK", "num_warps"),
        [(64, 64, 16, 2), (64, 64, 32, 4), (128, 64, 16, 4), (64, 128, 16, 4), (128, 128, 16, 8), (128, 128, 32, 8)],
    ),
    "attention": (
        ("BM", "BN", "BD", "num_warps"),
        [(32, 32, 32, 4), (64, 32, 16, 8), (64, 32, 32, 8), (32, 32, 16, 4), (32, 32, 64, 4), (16, 32, 32, 4)],
    ),
}


def inline(table: dict[str, Any]) -> str:
    return "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in table.items()) + " }"


def build(out: Path) -> None:
    shipped = tomllib.loads(Path(ops.__file__).with_name("strata.toml").read_text())["triton"]
    lines = ["[cache]", f'name = "{PROJECT}"', 'version = "1.0"', 'configs = "all"']
    for kernel, (names, tiles) in TILES.items():
        # Both of the source's forms: the one for tensor cores, and the one written for multiply-adds.
        configs = [
            dict(zip(names, tile, strict=True)) | {"DOT": dot, "num_stages": 1}
            for tile in tiles
            for dot in ("fp16", "fp32")
        ]
        lines += [
            f"[triton.{kernel}]",
            f'function = "{shipped[kernel]["function"]}"',
            f'triton = "{CURRENT_TRITON}"',
            f"signature = {inline(shipped[kernel]['signature'])}",
            'types = { T = "fp16" }',
            f"constants = {inline(CONSTANTS[kernel])}",
            f"configs = [{', '.join(map(inline, configs))}]",
        ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "strata.toml").write_text("\n".join(lines))
        command = ["wheel", folder, "--arch", "sm75", "--cuda", "12", "--out", str(out)]
        sys.exit(subprocess.run([sys.executable, "-m", "strata_build", *command]).returncode)


def run() -> None:
    import torch

    cache = strata_kernels.load(PROJECT)
    selection = strata_kernels.load("strata-kernels").selection()
    print(f"{selection.cell}, {selection.level}{' (a proxy)' * selection.replayed}, on {selection.device}")

    x, weight, product = torch.randn(3, SIZE, SIZE, dtype=torch.float16, device="cuda")
    shifts = torch.empty(0, dtype=torch.int32, device="cuda")

    def linear(config: dict[str, Any]) -> None:
        launch = cache.kernel("linear")[((SIZE // config["BM"]) * (SIZE // config["BN"]),)]
        sizes = SIZE, SIZE, SIZE, *x.stride(), *weight.stride(), SIZE, -1
        launch(x, weight, x, shifts, product, *sizes, **CONSTANTS["linear"], config=config)

    q, k, v, attended = torch.randn(4, 1, HEADS, LENGTH, DIM, dtype=torch.float16, device="cuda")
    lse = torch.empty(HEADS, LENGTH, device="cuda")

    def attention(config: dict[str, Any]) -> None:
        launch = cache.kernel("attention")[(HEADS * LENGTH // config["BM"],)]
        sizes = *q.stride()[:3] * 3, HEADS, HEADS, 1, LENGTH, LENGTH, 0, HEADS, 1, LENGTH
        launch(
            q, k, v, attended, lse, lse, *sizes, math.log2(math.e) / DIM**0.5, **CONSTANTS["attention"], config=config
        )

    compare(f"linear {SIZE}^3", lambda: ops.linear(x, weight), linear, product)
    compare(
        f"causal attention {HEADS} x {LENGTH} x {DIM}", lambda: ops.attention(q, k, v, causal=True), attention, attended
    )


def compare(name: str, ours: Callable[[], Any], peer: Callable[[dict[str, Any]], None], peer_out: Any) -> None:
    from strata_kernels.ops._timing import gpu_seconds

    want, times = ours().float(), []
    for variant in strata_kernels.load(PROJECT).selection().manifest.variants(peer.__name__):
        peer_out.fill_(math.nan)
        times.append(gpu_seconds([functools.partial(peer, variant.config)] * 2, repeats=3))
        if not (peer_out - want).norm() / want.norm() < 2e-3:
            sys.exit(f"{name} with {variant.config} gives another result.")
        print(f"  {times[-1] * 1e6:8.0f} us, {variant.spills:5} bytes spilled: {variant.config}")
    shipped = gpu_seconds([ours] * 8)
    print(
        f"{name}: shipped {shipped * 1e6:.0f} us, Triton {CURRENT_TRITON} at best {min(times) * 1e6:.0f} us "
        f"of {len(times)} tiles: {min(times) / shipped:.1f}x"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["build", "run"])
    parser.add_argument("out", nargs="?", type=Path, default=Path("dist"), help="where `build` writes its wheel")
    args = parser.parse_args()
    build(args.out) if args.step == "build" else run()
