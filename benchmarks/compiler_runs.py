"""A serving engine's first result: from its cold JIT, from its warm cache, and from a wheel with no compiler.

    strata-build wheel examples/flashinfer --arch sm90
    strata-kernels install "flashinfer-example-kernels[sm90]" --from dist
    python benchmarks/compiler_runs.py flashinfer

Each run is a new process, and the wheel's starts with empty caches. It fails unless all give the same results.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from strata_build.workloads.jit_caches import empty_jit_caches

EXAMPLES = Path(__file__).parents[1] / "examples"
PROGRAM = """
import time
start = time.perf_counter()
import runpy, sys
program, project, out = sys.argv[1:]
if project:
    import strata_kernels
    strata_kernels.activate(project, on_miss="error")
run = runpy.run_path(program)["run"]
import torch
imported = time.perf_counter()
results = [ours.cpu() for ours, _ in run()]
done = time.perf_counter()
torch.save([done - start, done - imported, results], out)
"""


class Run(NamedTuple):
    whole: float
    after_imports: float
    results: list[torch.Tensor]


def start(example: str, caches: Path, project: str = "", **env: str) -> Run:
    with tempfile.NamedTemporaryFile() as out:
        command = [sys.executable, "-c", PROGRAM, str(EXAMPLES / example / "program.py"), project, out.name]
        subprocess.run(command, env=os.environ | empty_jit_caches(caches) | env, check=True)
        return Run(*torch.load(out.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=["flashinfer", "sglang", "deepgemm"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "ninja").symlink_to(shutil.which("ninja") or sys.exit("The engines need ninja."))
        runs = {"cold JIT": [start(args.example, work / "own")], "warm cache": [], "wheel": []}
        for repeat in range(args.repeats):
            runs["warm cache"].append(start(args.example, work / "own"))
            fresh = work / str(repeat)
            bare = {"PATH": name, "CUDA_HOME": str(work / "none"), "STRATA_KERNELS_CACHE": str(fresh)}
            runs["wheel"].append(start(args.example, fresh, f"{args.example}-example-kernels", **bare))
    for mode, each in runs.items():
        whole = statistics.median(run.whole for run in each)
        after_imports = statistics.median(run.after_imports for run in each)
        print(f"{args.example:11}{mode:11}{whole:7.2f} s, of which {after_imports:6.2f} s after the imports")
    own = runs["cold JIT"][0].results
    for run in runs["wheel"]:
        torch.testing.assert_close(run.results, own)
    print("identical results" if all(map(torch.equal, runs["wheel"][0].results, own)) else "close results")


if __name__ == "__main__":
    main()
