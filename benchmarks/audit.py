"""Reading a library beside cuobjdump's listing of it, and the time of a process's first `backend()` call.

    pip install --no-deps --target /tmp/site sgl-kernel==0.3.21
    python benchmarks/audit.py /tmp/site [MORE_LIBRARIES...]

Each figure is the median of fresh processes, taken in turns, with the files in the page cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from strata_build.toolchains import cuda_toolchain
from strata_matrix import CELLS

READ = """
import sys, time
from strata_kernels.binary import read_binary
start = time.perf_counter()
images = read_binary(sys.argv[1]).images
print(time.perf_counter() - start, len(images))
"""
AUDIT = "import sys; from strata_kernels.cli import main; main(['audit', sys.argv[1], '--arch', 'all'])"
BACKEND = """
import sys, time
sys.path.insert(0, sys.argv[1])
start = time.perf_counter()
import strata_kernels
verdict = strata_kernels.backend("sgl_kernel", arch="sm90")
first = time.perf_counter()
strata_kernels.backend("sgl_kernel", arch="sm90")
print(first - start, time.perf_counter() - first)
assert verdict, verdict
"""


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def run(*command: str | Path) -> Run:
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{command} exited with {process.returncode}")
        output.seek(0)
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, output.read())


def median_field(runs: list[Run], index: int) -> float:
    return statistics.median(float(each.output.split()[index]) for each in runs)


def compare(library: Path, repeats: int) -> str:
    commands = [
        (sys.executable, "-c", READ, library),
        (sys.executable, "-c", AUDIT, library),
        (cuda_toolchain(CELLS[-1]).tool("cuobjdump"), "-all", "-lelf", "-lptx", library),
    ]
    _warm_up, *rounds = [[run(*command) for command in commands] for _ in range(repeats + 1)]
    reads, audits, listings = map(list, zip(*rounds, strict=True))
    images = len(listings[0].output.splitlines())
    if median_field(reads, 1) != images:
        sys.exit(f"{library}: cuobjdump lists {images} images, and read_binary {median_field(reads, 1)}")
    read = median_field(reads, 0)
    audit, listing = (statistics.median(each.seconds for each in runs) for runs in (audits, listings))
    audit_mb, listing_mb = (max(each.peak_mb for each in runs) for runs in (audits, listings))
    return (
        f"| {library.name} | {library.stat().st_size / 1e6:.0f} | {images} | {read * 1e3:.1f} ms "
        f"| {listing * 1e3:.0f} ms, {listing_mb:.0f} MB | {listing / read:.0f} "
        f"| {audit * 1e3:.0f} ms, {audit_mb:.0f} MB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", type=Path, help="a folder that sgl-kernel is installed in")
    parser.add_argument("libraries", nargs="*", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    own = [args.site / "sgl_kernel" / name for name in ("flash_ops.abi3.so", "sm90/common_ops.abi3.so")]
    if not all(path.exists() for path in own):
        parser.error(f"run this first: pip install --no-deps --target {args.site} sgl-kernel==0.3.21")

    print("| Library | MB | Images | `read_binary` | cuobjdump | Ratio | The whole `audit` command |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for library in (*own, *args.libraries):
        print(compare(library, args.repeats), flush=True)
    calls = [run(sys.executable, "-c", BACKEND, args.site) for _ in range(2 * args.repeats + 1)]
    first, later = median_field(calls, 0) * 1e3, median_field(calls, 1) * 1e3
    print(f'\nbackend("sgl_kernel"): {first:.0f} ms with all of its imports, and {later:.0f} ms the next time')


if __name__ == "__main__":
    main()
