"""The `strata-kernels` command. Exit 0: fine. 1: the answer is no. 2: the input is wrong."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from strata_kernels import __version__
from strata_kernels.cli.running import INTERRUPTED, add_common_options, run_command
from strata_kernels.errors import StrataError
from strata_matrix import MatrixError

_COMMANDS = {
    "run": "run a program with its Triton kernels served from wheels, or else compiled for this card",
    "cache": "list, clear or export the local cache of live compiles",
    "audit": "say which archs a wheel, library, folder or installed package runs on",
    "doctor": "say what runs on this machine's GPUs, and how to fix the rest",
    "check": "run every shipped op on a GPU against its reference",
    "install": "install a project's wheels for this machine's GPUs, from the place that you name",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="strata-kernels", description="Run GPU programs on any card, and know before launch what runs."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    add_common_options(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"{__package__}.{name}")
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        add_common_options(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if argv is None else argv)
    cut = (
        words.index("--")
        if "--" in words and "install" in words[: words.index("--")] and "run" not in words[:1]
        else len(words)
    )
    args = parser.parse_args(words[:cut])
    if "passed_on" in args:
        args.passed_on = words[cut + 1 :]
    elif cut < len(words):
        args = parser.parse_args(words)
    return run_command(args, lambda: args.run(args), {MatrixError: 2, StrataError: 1, KeyboardInterrupt: INTERRUPTED})
