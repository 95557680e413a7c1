"""The arguments of every command. It imports none of them, so that `--help` and a wrong argument answer at once."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from strata_build.simulator.options import LAUNCH_LIMIT
from strata_build.workloads.verifying.budget import DEFAULT_SECONDS
from strata_kernels import __version__
from strata_kernels.cli.running import add_common_options
from strata_kernels.format.sizes import parse_size
from strata_kernels.processes.children import DEFAULT_TIME_LIMIT, EXTENSION_TIME_LIMIT
from strata_kernels.runtime.driver import native_archs
from strata_matrix import Arch, Platform, parse_archs
from strata_matrix.arch_list import parse_platforms

_WORKLOAD = "the workload, such as python workload.py or pytest; default: the project's"


def make_parser() -> argparse.ArgumentParser:
    """What it parses has a `module`, which names the command's module in this package."""
    top = argparse.ArgumentParser(prog="strata-build", description="Builds GPU kernels into per-arch wheels.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(module=name.replace("-", "_"))
        return parser

    parser = command("matrix", "List the cells, and why the others don't exist.")
    parser.add_argument("--arch", action="append", metavar="LIST", help="only these archs")
    parser.add_argument("--cuda", type=cuda_major, metavar="N", help="only this CUDA major")
    _add_platform_option(parser, "all")
    parser.add_argument("--project", type=Path, metavar="DIR", help="only the cells that this project publishes")

    parser = command(
        "init", "Write a project's settings, into its pyproject.toml if it has one, and a GitHub workflow."
    )
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: this folder")
    parser.add_argument("--name", help="of the wheels; default: the package's or the folder's name, with -kernels")
    parser.add_argument("--arch", action="append", metavar="LIST", help="the archs to publish; default: all")
    _add_platform_option(parser, "those that the archs need")
    parser.add_argument("--no-setup", action="store_true", help="don't run setup.py to find its extensions")
    parser.add_argument("--workload", metavar="COMMAND", help="what to record; default: workload.py, or else the tests")
    parser.add_argument(
        "--compile-commands", type=Path, metavar="FILE", help="CMake's compile_commands.json; default: one under build"
    )
    parser.add_argument(
        "--workflow-from",
        metavar="OWNER/REPO@COMMIT",
        help="strata-kernels on GitHub; default: where it was installed from",
    )

    parser = command("wheel", "Compile a project's kernels, and write a wheel for each cell.")
    parser.add_argument("project", nargs="?", type=Path, help="its folder; default: our own kernels")
    parser.add_argument("--arch", action="append", required=True, metavar="LIST", help="sm75, '7.5;8.6', Turing, all")
    parser.add_argument("--cuda", type=cuda_major, metavar="N", help="only this CUDA major; default: each")
    _add_platform_option(parser, "the project's")
    parser.add_argument("--torch", action="append", metavar="LIST", help="build extensions for these: '2.13,2.14'")
    parser.add_argument("--python", action="append", metavar="LIST", help="build extensions for these: '3.12,3.13'")
    parser.add_argument("--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")
    parser.add_argument("--jobs", type=positive, metavar="N", help="compilers at once; default: what the machine holds")
    parser.add_argument(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help=f"for each compile; default: {DEFAULT_TIME_LIMIT}, or {EXTENSION_TIME_LIMIT} with extensions",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run the compile jobs on this Dask cluster")
    parser.add_argument("--all-configs", action="store_true", help="keep every config that fits, for `tune`")

    parser = command("gather", "Write the main wheel for cells that were built apart, and fail if any is missing.")
    parser.add_argument("project", nargs="?", type=Path, default=Path(), help="default: this folder")
    parser.add_argument("--out", type=Path, default=Path("dist"), metavar="DIR", help="it has the cells; default: dist")

    parser = command("runtime", "Write strata-kernels' own wheel, with its launcher compiled by the locked compiler.")
    _add_platform_option(parser, "the first")
    parser.add_argument("--out", type=Path, default=Path("dist"), metavar="DIR", help="default: dist")

    parser = command("prune", "Shrink the store of compiled images, least recently used first.")
    parser.add_argument("--max-size", type=parse_size, metavar="SIZE", help="keep at most this much: 500MB, 2GiB, 0")
    parser.add_argument("--unused-days", type=positive, metavar="N", help="remove what no build has used for N days")
    parser.add_argument("--dry-run", action="store_true", help="only say what would go")

    parser = command(
        "record",
        "Run a workload, and write down every Triton launch that it makes and all CUDA code that it compiles.",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="what it holds is kept; default: the project's first")
    parser.add_argument(
        "--arch", action="append", metavar="LIST", help="one run for each; default: this GPU's, or the project's"
    )
    parser.add_argument("--card", action="append", metavar="LIST", help="one run for each: 'H200,RTX 3090'")
    parser.add_argument("--sm-count", type=_counts, metavar="N[,N]", help="one run for each; default: a typical card's")
    parser.add_argument("--no-gpu", action="store_true", help="run on the CPU even if there is a GPU")
    parser.add_argument("--interpret", action="store_true", help="with no GPU, run kernels on the simulator")
    parser.add_argument("--replace", action="store_true", help="drop what the file holds for these archs")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the file lacks a launch")
    parser.add_argument("--merge", action="append", default=[], type=Path, metavar="FILE", help="add this recording")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help=_WORKLOAD)

    parser = command("tune", "Time every config that fits on this GPU, and write the winners to a file.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--project", type=Path, default=Path(), metavar="DIR", help="default: this folder")
    source.add_argument("--wheel", type=Path, help="this GPU's cell, built elsewhere with `wheel --all-configs`")
    parser.add_argument("--out", type=Path, default=Path("tuning.json"), metavar="FILE", help="other entries are kept")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help=_WORKLOAD)

    parser = command(
        "verify",
        "Run a workload, and compare what each launch writes from the wheel with what plain Triton writes.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--project", type=Path, default=Path(), metavar="DIR", help="its wheels in dist; default: this folder"
    )
    source.add_argument("--wheel", type=Path, metavar="FILE", help="one cell's wheel")
    source.add_argument("--live", action="store_true", help="no wheels: what `strata-kernels run` would compile")
    parser.add_argument(
        "--arch", action="append", metavar="LIST", help="older archs are replayed; default: this GPU's, or all"
    )
    parser.add_argument("--simulate", action="store_true", help="use the simulator even if there is a GPU")
    _add_launch_limit(parser)
    parser.add_argument(
        "--budget",
        type=_seconds,
        default=DEFAULT_SECONDS,
        metavar="SECONDS",
        help="time for comparing repeated launches, in each process, or inf; default: %(default)g",
    )
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help=_WORKLOAD)

    parser = command("simulate", "Run a workload on a simulated card, with real results and no GPU, and report faults.")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--project",
        type=Path,
        metavar="DIR",
        help="its wheels in dist; default: this folder's, or else what is installed",
    )
    source.add_argument("--wheel", type=Path, metavar="FILE", help="one cell's wheel")
    parser.add_argument(
        "--arch", action="append", metavar="LIST", help="one run for each; default: sm75, or the oldest"
    )
    parser.add_argument("--no-race-checks", action="store_true", help="don't watch shared memory: about twice as fast")
    _add_launch_limit(parser)
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help=_WORKLOAD)

    parser = command("report", "Show each kernel on each arch, and what was lost since an earlier release.")
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL_OR_DIR")
    parser.add_argument("--arch", action="append", metavar="LIST", help="only these archs, in both releases")
    _add_platform_option(parser, "all")
    parser.add_argument(
        "--against",
        nargs="+",
        type=Path,
        metavar="WHEEL_OR_DIR",
        help="an earlier release: exit 1 if a cell has lost a kernel or its tensor cores",
    )
    parser.add_argument(
        "--accept", action="append", default=[], metavar="NAME", help="an intended loss: KERNEL, ARCH or KERNEL@ARCH"
    )
    parser.add_argument(
        "--recording",
        action="append",
        type=Path,
        metavar="FILE",
        help="show instead which of this recording's launches the wheels serve, and how to cover the rest",
    )
    parser.add_argument("--evidence", type=Path, metavar="DIR", help="test results; default: evidence/ by the wheels")
    parser.add_argument(
        "--variants", action="store_true", help="list each variant, and each CUDA kernel's largest block"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained page")
    parser.add_argument("--summary", type=Path, metavar="FILE", help="also append Markdown, as to $GITHUB_STEP_SUMMARY")

    parser = command("check-set", "Check that a folder of wheels is one whole release, fit to publish.")
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL_OR_DIR")
    parser.add_argument(
        "--max-size", type=parse_size, default="100MB", metavar="SIZE", help="for each wheel; default: %(default)s"
    )
    parser.add_argument("--release", metavar="VERSION", help="the version that all must have, such as the tag v1.2.0")
    parser.add_argument("--for-pypi", action="store_true", help="also check that they may be published there")

    parser = command("index", "Write a static package index of wheels, for any web server.")
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL_OR_DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="an index there keeps its releases")
    parser.add_argument("--files-at", metavar="URL", help="link to the wheels in this folder, which may hold {version}")

    for name, parser in commands.choices.items():
        if name not in ("gather", "init", "runtime"):
            parser.add_argument("--json", action="store_true")
    for parser in (top, *commands.choices.values()):
        add_common_options(parser)
    return top


def read_archs(written: list[str], platforms: Sequence[Platform] = ()) -> tuple[Arch, ...]:
    """The archs of a repeatable --arch. "all" and a family stand for those that these platforms have."""
    return parse_archs(" ".join(written), native_archs, platforms)


def asks_for_all(written: list[str] | None) -> bool:
    return " ".join(written or ()).strip().lower() == "all"


def read_platforms(written: list[str] | None) -> tuple[Platform, ...]:
    return parse_platforms(" ".join(written)) if written else ()


def _add_platform_option(parser: argparse.ArgumentParser, default: str) -> None:
    summary = f"linux-x86_64, linux-aarch64, windows-x86_64 or all; default: {default}"
    parser.add_argument("--platform", action="append", metavar="LIST", help=summary)


def _add_launch_limit(parser: argparse.ArgumentParser) -> None:
    summary = "a simulated launch that would take longer is skipped; default: %(default)g"
    parser.add_argument("--launch-limit", type=_seconds, default=LAUNCH_LIMIT, metavar="SECONDS", help=summary)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def cuda_major(text: str) -> int:
    """12, 12.9 and cu12 all name CUDA 12."""
    return positive(text.lower().removeprefix("cu").partition(".")[0])


def _counts(text: str) -> list[int]:
    return [positive(count) for count in text.replace(",", " ").split()]


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds. Give one such as 300, or inf")
