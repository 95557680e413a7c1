"""How time and memory grow with the number of variants. The kernel is trivial, so that our own share shows."""

import argparse
import tempfile
from pathlib import Path

from build_runs import build, show, show_titles

from strata_kernels.processes.limits import machine_capacity
from strata_matrix import find_cell

KERNEL = """
import triton
import triton.language as tl


@triton.jit
def fill(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)
"""
PROJECT = """
[cache]
name = "many"
version = "1.0"

[triton.fill]
function = "many:fill"
signature = {{ out = "*i32" }}
constants = {{ VALUE = {values} }}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000], metavar="VARIANTS")
    parser.add_argument("--jobs", type=int, default=machine_capacity().jobs)
    args = parser.parse_args()
    cell = find_cell("sm80-cu12")
    runs = {}

    def cold_and_unchanged(count: int):
        with tempfile.TemporaryDirectory(prefix="strata-benchmark-") as name:
            work = Path(name)
            (work / "many.py").write_text(KERNEL)
            (work / "strata.toml").write_text(PROJECT.format(values=list(range(count))))
            return {state: build(work, cell, work, args.jobs) for state in ("cold", "unchanged")}

    cold_and_unchanged(1)  # installs the toolchains
    show_titles()
    for count in args.counts:
        runs[count] = {
            state: show(f"{count} variants, {state}", run) for state, run in cold_and_unchanged(count).items()
        }
    least = min(runs)
    most = max(runs)
    print(f"\nFor {most / least:g} times the variants:")
    for state, small in runs[least].items():
        large = runs[most][state]
        print(
            f"{state}: {large.seconds / small.seconds:.1f} times the seconds, "
            f"{large.cpu_seconds / small.cpu_seconds:.1f} the CPU seconds, "
            f"{large.build_mib / small.build_mib:.1f} the build's memory"
        )


if __name__ == "__main__":
    main()
