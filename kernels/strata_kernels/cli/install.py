"""`strata-kernels install`."""

import argparse
import re
import shlex
import subprocess
import sys

from strata_kernels.doctor.installing import Release, cells_serving, environments_cuda, installer
from strata_kernels.doctor.machine import Machine, named_machine
from strata_kernels.errors import DriverError, StrataError
from strata_kernels.runtime import driver as cuda_driver
from strata_kernels.runtime.discovery import SHIPPED
from strata_matrix import PLATFORMS, parse_archs, parse_driver, this_platform


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows -- goes to pip or uv, as in: -- --find-links dist"
    parser.add_argument(
        "project", nargs="?", type=_project, default=SHIPPED, help="NAME or NAME==VERSION; default: %(default)s"
    )
    parser.add_argument("--arch", action="append", metavar="LIST", help="install for these GPUs, not this machine's")
    parser.add_argument(
        "--driver", metavar="VERSION", help="assume this driver: a CUDA version (12.4) or its own (550.54)"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the command, and run nothing")
    parser.set_defaults(passed_on=[])


def _project(text: str) -> tuple[str, str | None]:
    if not (found := re.fullmatch(r"([^\W_](?:[\w.-]*[^\W_])?)\s*(?:==\s*(\w[\w.+!-]*))?", text.strip(), re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME or NAME==VERSION. Give archs with --arch")
    return found[1], found[2]


def run(args: argparse.Namespace) -> int:
    machine, release = _machine(args), Release.of(*args.project)
    command = _command(machine, release, args.passed_on)
    if not release.is_known and args.dry_run:
        print(f"note: {release.project} is not installed, so this assumes that it has every cell.", file=sys.stderr)
    print(_shown(command), flush=True)
    if args.dry_run:
        return 0
    _run(command)
    if not release.is_known:
        # An installer only warns of an extra that does not exist. The main wheel is here now, and tells.
        installed = Release.of(release.project, None)
        again = _command(machine, installed._replace(version=release.version), args.passed_on)
        if again != command:
            print(_shown(again), flush=True)
            _run(again)
    return 0


def _machine(args: argparse.Namespace) -> Machine:
    driver = None if args.driver is None else parse_driver(args.driver)
    if args.arch:
        # The driver of the machine that builds an image says nothing of the one that will run it.
        here = [each for each in PLATFORMS.values() if each.name == this_platform()]
        archs = parse_archs(" ".join(args.arch), cuda_driver.native_archs, here, without_wheels=True)
        return named_machine(archs, driver, this_platform())
    try:
        return Machine(cuda_driver.devices(), driver or cuda_driver.driver_version(), is_local=True)
    except (DriverError, ImportError) as error:
        raise DriverError(
            f"{str(error).removesuffix('.')}. To install for a GPU that is not here, as in a container's build, "
            "name it.",
            command=f"strata-kernels install {args.project[0]} --arch sm75 --driver 12.4",
        ) from None


def _command(machine: Machine, release: Release, passed_on: list[str]) -> list[str]:
    cudart, cells = environments_cuda(), set()
    for gpu in machine.gpus:
        serving = cells_serving(gpu, release, machine.platform, machine.driver, cudart)
        if serving[0].arch.number != gpu.number and serving[0] not in cells:
            print(f"warning: sm{gpu.number} has no wheel of its own, and gets {serving[0].arch}'s.", file=sys.stderr)
        cells.update(serving)
    return [*installer(), *passed_on, release.requirement(sorted(cells))]


def _shown(command: list[str]) -> str:
    if sys.platform != "win32":
        return shlex.join(command)
    return " ".join(word if re.fullmatch(r"[\w:\\/.-]+", word) else f'"{word}"' for word in command)


def _run(command: list[str]) -> None:
    if status := subprocess.run(command).returncode:
        raise StrataError(
            f"The installer ended with status {status}, and its own message is above. If the wheels are in a folder or "
            "another index, add: -- --find-links DIR, or -- --extra-index-url URL"
        )
