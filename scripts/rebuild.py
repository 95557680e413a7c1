"""Build HEAD twice, in settings that share nothing but the locked toolchains, and compare the wheels' bytes."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from strata_kernels.processes.limits import machine_capacity
from strata_matrix import CELLS, Cell, find_cell

ROOT = Path(__file__).parents[1]
SOURCES = ("matrix", "kernels", "buildtools")


@dataclass(frozen=True)
class Setting:
    folder: str
    jobs: int
    umask: int
    env: dict[str, str]


def build(setting: Setting, work: Path, cell: Cell, project: str | None) -> Path:
    home = work / setting.folder
    checkout, scratch = home / "checkout", home / "scratch"
    checkout.mkdir(parents=True)
    scratch.mkdir()
    print(f"Building in {checkout}: empty store, --jobs {setting.jobs}, umask {setting.umask:03o}", flush=True)
    archive = subprocess.run(["git", "archive", "HEAD"], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    unpack = ["tar", "--extract", "--touch", "--no-same-permissions"]
    subprocess.run(unpack, input=archive, cwd=checkout, umask=setting.umask, check=True)
    env = {
        "PYTHONPATH": os.pathsep.join(str(checkout / folder) for folder in SOURCES),
        "STRATA_BUILD_STORE": str(home / "store"),
        "TMPDIR": str(scratch),
    }
    command = [sys.executable, "-m", "strata_build", "wheel", *filter(None, [project]), "--out", str(home / "dist")]
    command += ["--arch", cell.arch.name, "--cuda", str(cell.cuda.major), "--jobs", str(setting.jobs)]
    command += [] if project else ["--platform", "all"]
    if subprocess.run(command, cwd=checkout, env=os.environ | setting.env | env, umask=setting.umask).returncode:
        sys.exit("The build failed, so there is nothing to compare.")
    return home / "dist"


def members(wheel: Path) -> dict[str, tuple[object, ...]]:
    with zipfile.ZipFile(wheel) as archive:
        return {info.filename: (archive.read(info), info.external_attr, info.date_time) for info in archive.infolist()}


def same(first: Path, second: Path) -> bool:
    if (data := first.read_bytes()) == second.read_bytes():
        print(f"identical  {hashlib.sha256(data).hexdigest()}  {first.name}")
        return True
    left, right = members(first), members(second)
    changed = sorted(name for name in {*left, *right} if left.get(name) != right.get(name))
    print(f"DIFFERENT  {first.name}", *(changed[:20] or ["only in order or compression"]), sep="\n    ")
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cell", nargs="?", default="sm75-cu12", choices=[cell.name for cell in CELLS], metavar="CELL")
    parser.add_argument("--project", metavar="DIR", help="within the repository; default: the shipped kernels")
    parser.add_argument("--against", type=Path, metavar="DIR", help="take the first build's wheels from here")
    args = parser.parse_args()
    cell = find_cell(args.cell)
    assert cell
    if args.against and not any(args.against.glob(f"*_{cell.name.replace('-', '_')}-*.whl")):
        parser.error(f"{args.against} has no wheel for {cell}. Build it first, or leave out --against")
    jobs = machine_capacity().jobs
    usual = Setting("first", jobs, 0o022, {"PYTHONHASHSEED": "1", "TZ": "UTC"})
    other = Setting(
        "zwei/a second é", jobs + 1, 0o077, {"PYTHONHASHSEED": "2", "TZ": "JST-9", "SOURCE_DATE_EPOCH": "1"}
    )
    with tempfile.TemporaryDirectory(prefix="strata-rebuild-") as work:
        first = args.against or build(usual, Path(work), cell, args.project)
        results = []
        for wheel in sorted(build(other, Path(work), cell, args.project).glob("*.whl")):
            if (first / wheel.name).exists():
                results.append(same(first / wheel.name, wheel))
            elif cell.name.replace("-", "_") in wheel.name:
                sys.exit(f"{first} has no {wheel.name}. Check out the commit that its wheels were built from.")
            else:
                print(f"not compared: {first} has no {wheel.name}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
