"""Time one cell: cold, cold with one job, cold for all platforms, with nothing changed, and after an edit to a kernel.

It works on a copy of the sources, with empty stores of its own. Run it on a quiet machine.
"""

import argparse
import ast
import compileall
import io
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from build_runs import build, show, show_titles

from strata_build.execution.lending import PACKAGES
from strata_build.project import SHIPPED_PROJECT, Project, read_project
from strata_build.toolchains import LockedPython, cuda_toolchain
from strata_kernels.processes.limits import machine_capacity
from strata_matrix import BUILD_PLATFORM, CELLS, CURRENT_TRITON, Cell, find_cell

REBUILDS = 5


def install_toolchains(cell: Cell) -> None:
    """So that no download is timed."""
    cuda_toolchain(cell).nvcc_command()
    for triton in (cell.arch.matmul_triton, CURRENT_TRITON):
        LockedPython(BUILD_PLATFORM).env(triton)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "strata_build", "runtime", "--platform", "all", "--out", out]
        subprocess.run(command, check=True, capture_output=True)


def cubins(wheel: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.endswith(".cubin")}


def edit_first_kernel(project: Project, root: Path) -> str:
    kernel = project.kernels[0]
    module, _, name = kernel.function.partition(":")
    file = root.joinpath(*module.split(".")).with_suffix(".py")
    text = file.read_text(encoding="utf-8")
    last = next(node for node in ast.parse(text).body if getattr(node, "name", None) == name).body[-1]
    lines = text.splitlines(keepends=True)
    lines.insert(last.lineno - 1, f"{' ' * last.col_offset}tl.debug_barrier()\n")
    file.write_text("".join(lines), encoding="utf-8")
    return kernel.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", nargs="?", type=Path, help="one with a [triton.NAME]; default: the shipped kernels")
    parser.add_argument("--cell", default="sm75-cu12", choices=[cell.name for cell in CELLS], metavar="CELL")
    parser.add_argument("--jobs", type=int, default=machine_capacity().jobs)
    args = parser.parse_args()
    cell = find_cell(args.cell)
    install_toolchains(cell)
    with tempfile.TemporaryDirectory(prefix="strata-benchmark-") as name:
        work = Path(name)
        sources = work / "sources"
        for package, folder in PACKAGES.items():
            shutil.copytree(folder, sources / package)
        # As in an installed strata-build, which keeps here what the runtime's wheel is made from.
        (sources / "strata_build/_root").mkdir(exist_ok=True)
        for file in ("pyproject.toml", "setup.py", "README.md", "strata_kernels.pth"):
            shutil.copy(Path(__file__).parents[1] / file, sources / "strata_build/_root")
        compileall.compile_dir(sources, quiet=1)  # as pip does
        project = args.project and shutil.copytree(args.project, work / "project")

        def run(store: str = "parallel", jobs: int = args.jobs, platform: str = BUILD_PLATFORM.name):
            return build(project, cell, work / store, jobs, sources, platform)

        show_titles()
        cold = show(f"cold, --jobs {args.jobs}", run())
        every = show("cold, for all platforms", run("platforms", platform="all"))
        serial = show("cold, one after another", run("serial", 1))
        rebuilds = sorted((run() for _ in range(REBUILDS)), key=lambda each: each.seconds)
        rebuilt = show(f"nothing changed, median of {REBUILDS}", rebuilds[REBUILDS // 2])
        kernel = edit_first_kernel(read_project(project or SHIPPED_PROJECT), project or sources)
        edited = show(f"after an edit to {kernel}", run())
    assert cold.wheels == serial.wheels == rebuilt.wheels != edited.wheels, "the wheels are not what they should be"
    images = list(filter(None, map(cubins, every.wheels.values())))
    assert images == images[:1] * len(cell.platforms), "the platforms' cubins differ"
    print(f"\n{len(images)} platforms take {every.seconds / cold.seconds:.2f} times as long as one.")
    print(f"Their {len(images[0])} cubins are the same bytes in every wheel.")
    print(f"Cold is {serial.seconds / cold.seconds:.2f} times as fast as one after another, with the same bytes.")
    print(f"A rebuild with nothing changed takes {rebuilt.seconds / cold.seconds:.1%} of a cold one.")
    print(f"The edit to {kernel} recompiled {edited.compiled} of {edited.compiled + edited.cached}.")


if __name__ == "__main__":
    main()
