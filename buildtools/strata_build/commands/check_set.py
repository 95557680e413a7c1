"""`strata-build check-set`."""

import argparse
import json

from packaging.version import InvalidVersion, Version

from strata_build.errors import BuildError, InputError
from strata_build.release.set_check import check_set
from strata_build.release.wheel_files import find_wheels
from strata_kernels import IS_ON_PYPI
from strata_kernels.audit.text import counted, printable
from strata_kernels.format.sizes import show_size


def run(args: argparse.Namespace) -> int:
    try:
        version = None if args.release is None else Version(args.release)
    except InvalidVersion:
        raise InputError(f"--release {args.release!r} is not a version. Write it as 1.2.0 or v1.2.0.") from None
    if args.for_pypi and not IS_ON_PYPI:
        raise BuildError(
            "These wheels cannot be published to PyPI. Each requires strata-kernels, and its owner has not registered "
            "that name there, so your users could get a stranger's package. Publish them to your own index, which "
            "can carry strata-kernels too.",
            command="strata-build index dist --out site/simple",
        )
    wheels = find_wheels(args.wheels)
    result = check_set(wheels, max_size=args.max_size, version=version)
    if args.json:
        files = [{"file": str(wheel), "size": wheel.size, "sha256": wheel.sha256} for wheel in wheels]
        print(json.dumps({"format": 1, "ok": not result.problems, **vars(result), "wheels": files}, indent=2))
    elif result.problems:
        print(f"Not fit to publish, for {counted(len(result.problems), 'reason')}:")
        print("\n".join(f"- {printable(problem)}" for problem in result.problems))
    else:
        names = ", ".join(f"{name} {version}" for name, version in result.projects.items())
        largest = show_size(max(wheel.size for wheel in wheels))
        print(f"{names} is whole: {counted(len(wheels), 'wheel')}, the largest {largest} of {show_size(args.max_size)}")
    return 1 if result.problems else 0
