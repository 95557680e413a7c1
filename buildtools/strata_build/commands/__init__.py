"""One module for each subcommand: `add_arguments(parser)`, and `run(args)`, which returns the exit status.

A module imports the heavy parts of the build inside `run`, so that `--help` and a wrong argument answer at once.
"""

import argparse

from strata_kernels.runtime.driver import native_archs
from strata_matrix import Arch, parse_archs


def read_archs(written: list[str]) -> tuple[Arch, ...]:
    """The archs of a repeatable --arch."""
    return parse_archs(" ".join(written), native_archs)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def cuda_major(text: str) -> int:
    """12, 12.9 and cu12 all name CUDA 12."""
    return positive(text.lower().removeprefix("cu").partition(".")[0])
