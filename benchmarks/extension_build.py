"""Builds an extension from an empty store, again with nothing changed, and from an empty store in another folder.

    python benchmarks/extension_build.py [OPTIONS OF strata-build wheel]

It needs no GPU. It fails unless all three give the same bytes.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples/torch_load"


def build(work: Path, options: list[str]) -> tuple[float, dict[str, bytes]]:
    project = work / "project"
    if not project.exists():
        shutil.copytree(EXAMPLE, project)
    command = [sys.executable, "-m", "strata_build", "wheel", str(project), "--out", str(work / "dist"), *options]
    start = time.perf_counter()
    subprocess.run(
        command, env=os.environ | {"STRATA_BUILD_STORE": str(work / "store")}, check=True, capture_output=True
    )
    return time.perf_counter() - start, {wheel.name: wheel.read_bytes() for wheel in work.glob("dist/*.whl")}


def main(options: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        cold, wheels = build(Path(name, "first"), options)
        again = [build(Path(name, "first"), options) for _ in range(5)]
        elsewhere, others = build(Path(name, "in another/folder é"), options)
    print(f"Empty store: {cold:.0f} s and {elsewhere:.0f} s")
    print(f"Nothing changed: {statistics.median(seconds for seconds, _ in again):.2f} s")
    is_same = bool(wheels) and all(each == wheels for each in (others, *(built for _, built in again)))
    print(f"{len(wheels)} wheels, {'the same' if is_same else 'NOT the same'} in every build")
    sys.exit(not is_same)


if __name__ == "__main__":
    main(sys.argv[1:] or ["--arch", "sm90", "--cuda", "13"])
