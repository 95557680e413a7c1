"""The `strata-kernels` command. Exit 0: fine. 1: the answer is no. 2: the input is wrong."""

import argparse
import os
import sys
from collections.abc import Sequence

from strata_kernels import __version__
from strata_kernels.audit.text import printable
from strata_kernels.cli import audit, check, doctor
from strata_kernels.errors import StrataError
from strata_matrix import MatrixError

_COMMANDS = (
    ("audit", audit, "say which archs a wheel, library, folder or installed package runs on"),
    ("doctor", doctor, "say what runs on this machine's GPUs, and how to fix the rest"),
    ("check", check, "run every shipped op on a GPU against its reference"),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="strata-kernels", description="Know before launch what runs on a GPU.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module, summary in _COMMANDS:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (MatrixError, StrataError) as error:
        print("error:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 2 if isinstance(error, MatrixError) else 1
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would report the pipe again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
