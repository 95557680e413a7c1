"""Times a cold build of one shipped cell for one platform and for all, and compares the cubins of the wheels.

    python benchmarks/build_platforms.py [CELL]

Run it on a quiet machine. It fails unless every platform's wheel holds the same cubins.
"""

import io
import statistics
import sys
import tempfile
import zipfile
from pathlib import Path

from build_runs import build, show, show_titles

from strata_build.execution.limits import machine_capacity
from strata_matrix import BUILD_PLATFORM, find_cell

ROUNDS = 2


def cubins(wheel: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".cubin")}


def main(name: str = "sm75-cu12") -> None:
    cell, jobs = find_cell(name), machine_capacity().cores
    seconds: dict[str, list[float]] = {BUILD_PLATFORM.name: [], "all": []}
    with tempfile.TemporaryDirectory() as scratch:
        build(None, cell, Path(scratch, "toolchains"), jobs, platform="all")  # so that no download is timed
        show_titles()
        for turn in range(ROUNDS):
            for platform, times in seconds.items():
                run = show(platform, build(None, cell, Path(scratch, f"{platform}{turn}"), jobs, platform=platform))
                times.append(run.seconds)
    one, every = map(statistics.mean, seconds.values())
    found = [cubins(wheel) for file, wheel in run.wheels.items() if cell.arch.name in file]
    is_same = len(found) == len(cell.platforms) and bool(found[0]) and all(each == found[0] for each in found)
    print(f"{len(found)} platforms take {every / one:.2f} times as long as one")
    print(f"{len(found[0])} cubins, {'the same' if is_same else 'NOT the same'} in every wheel")
    sys.exit(not is_same)


if __name__ == "__main__":
    main(*sys.argv[1:])
