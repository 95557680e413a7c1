"""`strata-kernels check`: runs every shipped op against its reference, and prints a table for a bug report."""

import argparse
import importlib.util
import json
import platform
from typing import TYPE_CHECKING

import strata_kernels
from strata_kernels.errors import StrataError
from strata_kernels.runtime.discovery import SHIPPED
from strata_matrix import this_platform

if TYPE_CHECKING:
    from strata_kernels.ops._self_check import Result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU, in CUDA's order (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    if not importlib.util.find_spec("torch"):
        raise StrataError(
            "The ops work on torch tensors, and torch is not installed.",
            command="strata-kernels doctor" if this_platform().startswith("windows") else "pip install torch",
        )
    # torch comes first: the choice of cell follows the cudart that it loads.
    import torch

    from strata_kernels.ops._self_check import run_cases

    selection = strata_kernels.load(SHIPPED).selection(args.device)
    if not torch.cuda.is_available():
        raise StrataError(f"torch {torch.__version__} cannot use {selection.device}.", command="strata-kernels doctor")
    with torch.cuda.device(args.device):
        results = sorted(run_cases(torch.device("cuda", args.device)), key=lambda result: result.op)
    passed = not any(result.problem for result in results)
    about = {
        "version": strata_kernels.__version__,
        "cell": selection.cell.name,
        "level": selection.level,
        "gpu": str(selection.device),
        "driver": str(selection.driver),
        "torch": str(torch.__version__),
        "platform": this_platform(),
        "python": platform.python_version(),
    }
    report = {"format": 1, "passed": passed, **about, "results": [result._asdict() for result in results]}
    print(json.dumps(report, indent=2) if args.json else _text(about, results))
    return 0 if passed else 1


def _text(about: dict[str, str], results: "list[Result]") -> str:
    rows = [("op", "case", "dtype", "error", "limit", "time, us", "evidence")]
    for result in results:
        error = "-" if result.error is None else f"{result.error:.1e}"
        time = "-" if result.microseconds is None else f"{result.microseconds:.1f}"
        evidence = "FAILED" if result.problem else about["level"]
        rows.append((result.op, result.case, result.dtype, error, f"{result.limit:.1e}", time, evidence))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    table.insert(1, f"|{'|'.join('-' * (width + 2) for width in widths)}|")

    failures = [f"{each.op} {each.case} {each.dtype}: {each.problem}" for each in results if each.problem]
    notes = [f"{len(results) - len(failures)} of {len(results)} cases passed.", *failures]
    if about["level"] == "replayed":
        notes.append(f"This GPU ran the PTX of {about['cell']}, so the times are not those of that arch.")
    heading = "strata-kernels {version}, {cell}, on {gpu}\n"
    heading += "driver for CUDA {driver}, torch {torch}, Python {python} on {platform}"
    return "\n".join([heading.format(**about), "", *table, "", *notes])
