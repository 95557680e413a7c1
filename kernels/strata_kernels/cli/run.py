"""`strata-kernels run`."""

import argparse
import os
import shutil
import subprocess
import sys

from strata_kernels.errors import StrataError
from strata_matrix import MatrixError, parse_archs

_HAS_HOOK = "import sys; sys.exit('strata_kernels.activation.start_up' not in sys.modules)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--as", dest="arch", metavar="ARCH", help="replay this older arch's code on the GPU")
    parser.add_argument(
        "--strict",
        action="append",
        default=[],
        metavar="PROJECT",
        help="make a miss an error for this project's kernels",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as: -- python train.py")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise MatrixError("There is nothing to run. End the line with a command, such as: -- python train.py")
    if not (program := shutil.which(command[0])):
        hint = f"Write: -- python {command[0]}" if command[0].endswith(".py") else "Check its name and PATH."
        raise MatrixError(f"{command[0]} is not a program that can be run. {hint}")
    env = dict(os.environ, STRATA_KERNELS_ACTIVATE="*")
    if args.strict:
        env["STRATA_KERNELS_STRICT"] = ",".join(args.strict)
    if args.arch is not None:
        first, *others = parse_archs(args.arch)
        if others:
            raise MatrixError(f"{args.arch!r} names {1 + len(others)} archs. Name one, such as {first}.")
        env["STRATA_KERNELS_AS"] = first.name
    _check_hook(program if os.path.basename(program).startswith("python") else sys.executable, env)
    if sys.platform != "win32":  # whose exec does not wait
        os.execve(program, command, env)
    return subprocess.run([program, *command[1:]], env=env, check=False).returncode


def _check_hook(python: str, env: dict[str, str]) -> None:
    """Without it, the program would run as if we were not there."""
    if subprocess.run([python, "-c", _HAS_HOOK], env=env, stdin=subprocess.DEVNULL, check=False).returncode:
        raise StrataError(
            f"{python} does not have strata-kernels installed, so the program would not be activated. Install "
            "the wheel into that environment, or call strata_kernels.activate() in the program."
        )
