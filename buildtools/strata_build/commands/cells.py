"""What `tune`, `verify` and `simulate` share: this machine's GPU, the cells that it can run, and their wheels."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from strata_build.build import build_wheels
from strata_build.errors import BuildError, InputError
from strata_build.project import Project
from strata_build.release.set_check import cache_problems
from strata_build.release.wheel_files import DamagedWheelError, WheelFile, find_wheels
from strata_kernels import DriverError
from strata_kernels.format.manifest import Manifest
from strata_kernels.runtime import driver
from strata_matrix import Arch, Cell, Platform, Target, this_platform


def first_gpu(purpose: str) -> driver.Device:
    try:
        return driver.device(0)
    except (DriverError, ImportError) as error:
        raise BuildError(f"{purpose} needs a GPU. {error}") from None


def why_not_here(cell: Cell, gpu: driver.Device) -> str | None:
    """Why a cell can be neither run nor replayed on this machine."""
    if reason := Target.parse(cell.arch.triton_target).why_not(gpu.number, ptx=True):
        return reason
    if (version := driver.driver_version()) < cell.driver_floor:
        return f"it needs a driver for CUDA {cell.driver_floor}, and this one has {version}"
    return None


def cell_wheel_at(path: Path) -> tuple[Cell, WheelFile]:
    wheel = None if path.is_dir() else find_wheels([path])[0]
    if not wheel or not wheel.cell:
        raise InputError(f"{path} is not a cell's wheel. Name one whose name holds the arch.")
    return wheel.cell, wheel


@contextlib.contextmanager
def unpacked(wheel: WheelFile) -> Iterator[Manifest]:
    """Raises DamagedWheelError unless every image is as the manifest says."""
    with wheel.unpacked_cache() as folder:
        if problems := cache_problems(wheel, folder):
            raise DamagedWheelError(f"{wheel}: {problems[0]}. Build or download it again.")
        yield Manifest(folder)


def built_wheels(project: Project, cells: list[Cell]) -> list[tuple[Cell, WheelFile]]:
    """Those in dist are the ones that get published, so only an arch with none there is built."""
    dist = project.folder / "dist"
    release = (project.name, Version(project.version))

    def host(cell: Cell) -> Platform:
        """This machine's platform, or else one whose images can be replayed here."""
        published = [each for each in cell.platforms if each in project.platforms]
        return next((each for each in published if each.name == this_platform()), published[0])

    def held() -> list[tuple[Cell, WheelFile]]:
        wheels = [wheel for wheel in find_wheels(dist.glob("*.whl")) if (wheel.project, wheel.version) == release]
        return [
            (cell, wheel) for cell in cells for wheel in wheels if wheel.cell == cell and wheel.platform == host(cell)
        ]

    have: set[Arch] = {cell.arch for cell, _ in held()}
    if missing := [cell for cell in cells if cell.arch not in have]:
        for warning in build_wheels(project, missing, dist).warnings:
            print(f"warning: {warning}", file=sys.stderr)
    wheels = held()
    for cell in (cell for cell in cells if cell not in dict(wheels)):
        print(f"warning: {cell} is not run, since {dist} has no wheel for it.", file=sys.stderr)
    return wheels
