"""Records the workloads in examples/corpus, builds them, verifies them, and writes the docs' table.

Its projects stay in dist/corpus, so a run for some archs adds to the table of the runs before it.
"""

import argparse
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from strata_build.simulator.gpu import SIMULATED_ARCHS
from strata_kernels.format.manifest import Manifest
from strata_kernels.runtime.driver import native_archs
from strata_matrix import BUILD_PLATFORM, Arch, Target, parse_archs

ROOT = Path(__file__).parents[1]
ARCHS = parse_archs("all", platforms=[BUILD_PLATFORM])
WORKLOADS, TABLE_PAGE = ROOT / "examples/corpus", ROOT / "docs/lowerings.md"
PROJECTS = sorted(path.stem.removeprefix("run_") for path in WORKLOADS.glob("run_*.py"))
# What is on this arch's tensor cores is a matrix kernel, whatever it multiplies.
MATRIX_ARCH = "sm80"
TABLE = re.compile(r"(?<=<!-- corpus -->\n).*?(?=<!-- end -->)", re.DOTALL)


def strata_build(*arguments: object) -> bool:
    return subprocess.run([sys.executable, "-m", "strata_build", *map(str, arguments)], check=False).returncode == 0


def runs_here(arch: Arch) -> bool:
    if not (gpus := native_archs()):
        return arch in SIMULATED_ARCHS
    return gpus[0] == arch.number or not Target.parse(arch.triton_target).why_not(gpus[0], ptx=True)


def run_project(name: str, folder: Path, archs: list[Arch]) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    # A kernel that cannot be built is to be counted, and not to stop the others.
    (folder / "strata.toml").write_text(
        f'[cache]\nname = "corpus-{name}"\nversion = "1"\ncuda = 12\nlaunches = ["launches.jsonl"]\n'
        f'import-paths = [{json.dumps(str(WORKLOADS))}]\nunbuildable = "leave-out"\n'
    )
    workload = ["--", sys.executable, WORKLOADS / f"run_{name}.py"]
    names = ",".join(map(str, archs))
    runnable = ",".join(arch.name for arch in archs if runs_here(arch))
    return (
        strata_build("record", "--no-gpu", "--replace", "--arch", names, "--out", folder / "launches.jsonl", *workload)
        and strata_build("wheel", folder, "--arch", names, "--out", folder / "dist")
        and (not runnable or strata_build("verify", "--project", folder, "--arch", runnable, *workload))
    )


def kernels_in(wheel: Path) -> dict[str, tuple[bool, bool]]:
    """For each kernel: whether every recorded launch was built, and whether all of those use tensor cores."""
    with TemporaryDirectory() as site, zipfile.ZipFile(wheel) as archive:
        archive.extractall(site, [name for name in archive.namelist() if name.endswith("manifest.json")])
        manifest = Manifest(next(Path(site).glob("strata_caches/*/sm*")))
        lacking = {each.kernel for each in manifest.left_out() if not each.label.endswith("(general)")}
        return {
            name: (name not in lacking, all(each.tensor_cores for each in manifest.variants(name)))
            for name in (kernel.name for kernel in manifest.kernels())
        }


def table(out: Path) -> str:
    found = {
        (name, arch.name): kernels_in(wheel)
        for name in PROJECTS
        for arch in ARCHS
        for wheel in (out / name / "dist").glob(f"*_{arch}_*.whl")
    }
    archs = [arch.name for arch in ARCHS if any((name, arch.name) in found for name in PROJECTS)]
    rows = [["Project", *archs], ["---"] * (1 + len(archs))]
    for name in PROJECTS:
        matrix = {kernel for kernel, flags in found.get((name, MATRIX_ARCH), {}).items() if all(flags)}
        rows.append([name + (f" ({len(matrix)})" if matrix else "")])
        for kernels in (found.get((name, arch), {}) for arch in archs):
            built, fast = sum(flags[0] for flags in kernels.values()), sum(map(all, kernels.values()))
            rows[-1].append(f"{built}/{len(kernels)}" + (f" ({fast})" if matrix or fast else "") if kernels else "")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=PROJECTS, default=PROJECTS)
    parser.add_argument("--arch", default="all")
    parser.add_argument("--out", type=Path, default=ROOT / "dist/corpus")
    args = parser.parse_args()
    failed = [name for name in args.only if not run_project(name, args.out / name, list(parse_archs(args.arch)))]
    print(text := table(args.out))
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}. The docs' table is unchanged.")
    if "|  |" not in text and text.count(" sm") == len(ARCHS):
        TABLE_PAGE.write_text(TABLE.sub(f"\n{text}\n", TABLE_PAGE.read_text()))


if __name__ == "__main__":
    main()
