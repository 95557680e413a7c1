"""The strata-build command. Exit 0: fine. 1: the build failed, or the answer is no. 2: the input is wrong."""

import argparse
import importlib
import signal
from collections.abc import Sequence

from strata_build.commands.arguments import make_parser
from strata_build.errors import BuildError, InputError
from strata_kernels import StrataError
from strata_kernels.cli.running import INTERRUPTED, run_command
from strata_matrix import MatrixError

_STATUSES = {InputError: 2, MatrixError: 2, BuildError: 1, StrataError: 1, OSError: 1, KeyboardInterrupt: INTERRUPTED}
# It keeps this strata-kernels, so it needs no --from.
_INSTALL_BUILD_NEEDS = 'strata-kernels install "strata-kernels[build]"'
_BUILD_NEEDS = ("build", "elftools", "filelock", "jinja2", "jsonschema", "packaging", "setuptools", "tomlkit")


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    # A CI runner's cancel then cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    return run_command(args, lambda: _run(args), _STATUSES)


def _run(args: argparse.Namespace) -> int:
    try:
        return int(importlib.import_module(f"{__package__}.{args.module}").run(args))
    except ModuleNotFoundError as error:
        if error.name not in _BUILD_NEEDS:
            raise
        raise InputError(f"strata-build needs {error.name}.", command=_INSTALL_BUILD_NEEDS) from error
    except KeyboardInterrupt as interrupt:
        raise KeyboardInterrupt("Stopped. The work that was finished is kept.") from interrupt
