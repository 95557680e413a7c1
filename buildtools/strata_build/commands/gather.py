"""`strata-build gather`."""

import argparse

from strata_build.errors import InputError
from strata_build.project import read_project
from strata_build.release.gathering import gather


def run(args: argparse.Namespace) -> int:
    project = read_project(args.project)
    if not args.out.is_dir():
        raise InputError(f"{args.out} is not a folder. Name the one that holds the arch wheels with --out.")
    print(gather(project, args.out))
    return 0
