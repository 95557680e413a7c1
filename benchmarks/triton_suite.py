"""Runs a seeded sample of Triton's own tests through live compiles, or plain Triton, as older archs on this GPU.

    python benchmarks/triton_suite.py TRITON/python/test/unit/language/test_core.py sm75:2000 plain-sm75:500

A smaller sample is the start of a larger one. What fails is run again natively, and counts only if it passes there.
A mode such as simulated-sm75 needs no GPU, and runs nothing again.
torch tells the tests of the real GPU, so that they do not skip what an old card lacks.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Many tests compare values, and then look in the code for an instruction that only a newer card has.
# For Pascal, a cuobjdump of CUDA 13 cannot even list the code.
_READS_CODE = re.compile(r"asm\b|ptx|sass|ttgir|ttir|llir|pattern")
_FAILURES = "refused", "wrong", "crashed", "stopped by the simulator"
_REFUSED = re.compile(r"TooLargeError|UncompilableError|OutOfResources|PTXASError|RuntimeError|CompilationError")


def work(tests: Path, mode: str, count: int, folder: Path, only: list[str]) -> None:
    """One of a mode's processes. It is started again after a crash, and goes on with what nobody has claimed."""
    settings = {"mode": mode, "count": count, "folder": str(folder), "only": only}
    env = os.environ | {"SUITE": json.dumps(settings), "STRATA_KERNELS_JOBS": "1", "OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent.absolute()), *sys.path])}
    env |= {"STRATA_KERNELS_CACHE": str(folder / "live"), "TRITON_CACHE_DIR": str(folder / "triton")}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "triton_suite_plugin",
        "-p",
        "no:cacheprovider",
        "--tb=line",
        tests.name,
    ]
    while not (folder / "done").exists():
        before = len(list(folder.glob("*.json")))
        done = subprocess.run(command, cwd=tests.parent, env=env, capture_output=True, text=True, check=False)
        if len(list(folder.glob("*.json"))) == before and not (folder / "done").exists():
            sys.exit(done.stdout + done.stderr)


def run(tests: Path, counts: dict[str, int], jobs: int, top: Path, only: list[str]) -> dict[str, list[dict]]:
    shares = {mode: max(1, round(jobs * count / sum(counts.values()))) for mode, count in counts.items()}
    with ThreadPoolExecutor(sum(shares.values())) as pool:
        tasks = []
        for mode, share in shares.items():
            (top / mode).mkdir(parents=True)
            tasks += [pool.submit(work, tests, mode, counts[mode], top / mode, only) for _ in range(share)]
        for task in tasks:
            task.result()
    return {mode: [json.loads(file.read_text()) for file in sorted((top / mode).glob("*.json"))] for mode in counts}


def kind_of(row: dict) -> str:
    if row["outcome"] != "failed":
        return row["outcome"]
    if "The simulator cannot run" in row["error"] or "the simulator found" in row["error"]:
        return "stopped by the simulator"
    if row["error"].startswith(("AssertionError", "assert", "CalledProcessError")) and _READS_CODE.search(row["line"]):
        return "instruction's name"
    return "refused" if _REFUSED.search(row["error"].partition(":")[0]) else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tests", type=Path, help="a file or a folder")
    parser.add_argument("samples", nargs="+", metavar="MODE:COUNT")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--work", type=Path, help="a new folder that keeps each test's result")
    args = parser.parse_args()
    counts = {mode: int(count) for mode, _, count in (sample.partition(":") for sample in args.samples)}
    with tempfile.TemporaryDirectory() as temporary:
        top = (args.work or Path(temporary)).absolute()
        results = run(args.tests, counts, args.jobs, top, [])
        failed = sorted({row["test"] for rows in results.values() for row in rows if kind_of(row) in _FAILURES})
        (top / "failed.txt").write_text("\n".join(failed))
        again = {"native": len(failed)}
        has_gpu = not any(mode.startswith("simulated-") for mode in counts)
        native = (
            run(args.tests, again, args.jobs, top, [str(top / "failed.txt")])["native"] if failed and has_gpu else []
        )
    excused = {row["test"] for row in native if row["outcome"] != "passed"}
    for mode, rows in results.items():
        kinds = {row["test"]: "fails natively" if row["test"] in excused else kind_of(row) for row in rows}
        print(f"{mode}: {dict(Counter(kinds.values()))}")
        for row in rows if not mode.startswith("plain") else ():
            if kinds[row["test"]] in _FAILURES:
                print(f"  {kinds[row['test']]}: {row['test']}: {' '.join(row['error'].split())[:300]}")


if __name__ == "__main__":
    main()
