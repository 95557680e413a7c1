"""Write strata-kernels' own wheel, with its launcher compiled by the locked compiler."""

import argparse
from pathlib import Path

from strata_matrix import PLATFORMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")


def run(args: argparse.Namespace) -> int:
    from strata_build.compiling.tools import local_tools
    from strata_build.store.files import write_atomically
    from strata_build.wheels.runtime import runtime_wheel

    with local_tools() as tools:
        wheel = runtime_wheel(next(iter(PLATFORMS.values())), tools)
    write_atomically({args.out / wheel.name: wheel.data})
    print(args.out / wheel.name)
    return 0
