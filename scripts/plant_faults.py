"""Plants a fault in each lowering in turn, in a copy of the code, and fails unless a test with no GPU finds it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
LOWERING = "kernels/strata_kernels/lowering"
SOURCES = "matrix", "kernels", "buildtools"
_TESTS_FAILED = 1  # pytest's exit status


class Fault(NamedTuple):
    file: str
    old: str
    new: str
    test: str


def read_faults() -> dict[str, Fault]:
    tables = tomllib.loads((ROOT / "tests/simulator/planted_faults.toml").read_text(encoding="utf-8"))
    return {name: Fault(**table) for name, table in tables.items()}


def failure_with(fault: Fault) -> str | None:
    """The test's error, or None if it did not fail."""
    with tempfile.TemporaryDirectory() as copy:
        for folder in (*SOURCES, "tests"):
            shutil.copytree(ROOT / folder, Path(copy, folder))
        file = Path(copy, LOWERING, fault.file)
        file.write_text(file.read_text(encoding="utf-8").replace(fault.old, fault.new), encoding="utf-8")
        paths = os.pathsep.join(os.path.join(copy, folder) for folder in SOURCES)
        env = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, "-m", "pytest", "--quiet", "--exitfirst", fault.test]
        done = subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True, check=False)
    errors = re.findall(r"^(?:E +)?([\w.]+Error\b.*)", done.stdout, re.MULTILINE)
    return (errors or ["it failed"])[-1][:200] if done.returncode == _TESTS_FAILED else None


def main() -> None:
    faults = read_faults()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=faults, default=faults)
    missed = []
    for name in parser.parse_args().only:
        failure = failure_with(faults[name])
        print(f"{name}: {failure or 'NOT FOUND'}", flush=True)
        if not failure:
            missed.append(name)
    if missed:
        sys.exit(f"No test found the fault in {', '.join(missed)}.")


if __name__ == "__main__":
    main()
