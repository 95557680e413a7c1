"""The simulator's speed on one core, for the installed attention and linear, with its checks off and on.

    python benchmarks/simulator.py sm75 sm60 sm120

The peer is Triton's interpreter on the same kernels' source, which is the other way to run them with no GPU.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

import strata_kernels
from strata_build.simulator.card import simulate_card
from strata_build.simulator.options import Options
from strata_kernels import ops
from strata_kernels.ops import _wheel
from strata_kernels.runtime.discovery import SHIPPED, find_installed
from strata_kernels.runtime.driver import Device
from strata_matrix import parse_archs

_REPEATS = 5


def calls(device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 4, 1024, 64, dtype=torch.half, device=device)
    x, weight = torch.randn(2, 1024, 1024, dtype=torch.half, device=device)
    return {"attention": lambda: ops.attention(q, k, v), "linear": lambda: ops.linear(x, weight)}


def simulated(arch):
    gpu = simulate_card(Device.typical(arch)).gpu
    strata_kernels.load(SHIPPED)
    rows = {}
    for name, call in calls("cuda").items():
        call()
        for checks in (False, True):
            gpu.options = Options(checks=checks, cores=1)
            before = gpu.totals.instructions
            rows[name, checks] = statistics.median(seconds_of(call) for _ in range(_REPEATS))
            instructions = (gpu.totals.instructions - before) / _REPEATS
        yield name, [instructions, rows[name, False], rows[name, True]]


def interpreted(arch):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/kernels"))
    from interpreting import InterpretedCache

    cache = InterpretedCache(next(each for each in find_installed(SHIPPED).manifests if each.cell.arch == arch))
    _wheel.cache = lambda: cache
    _wheel.DEVICE_TYPE = "cpu"
    torch.set_num_threads(1)
    return ((name, seconds_of(call)) for name, call in calls("cpu").items())


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(side, arch):
    """Each side changes its process for good, so each has its own."""
    command = [sys.executable, __file__, "--side", side, arch.name]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archs", nargs="+")
    parser.add_argument("--side", choices=["simulated", "interpreted"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    for arch in parse_archs(" ".join(args.archs)):
        if args.side:
            print(json.dumps(dict(globals()[args.side](arch))))
            continue
        peer = measure("interpreted", arch)
        for name, (instructions, unchecked, checked) in measure("simulated", arch).items():
            print(
                f"{arch} {name}: {instructions / unchecked / 1e6:.0f} million thread-instructions a second, "
                f"{unchecked:.2f} s; with checks {checked:.2f} s ({checked / unchecked:.1f} times); "
                f"Triton's interpreter {peer[name]:.2f} s"
            )


if __name__ == "__main__":
    main()
