"""`strata-kernels audit`."""

import argparse
import json
import sys

from strata_kernels.audit.reading.arguments import expand, read_subject
from strata_kernels.audit.report import subject_json, subject_lines
from strata_kernels.audit.subjects import Subject
from strata_kernels.audit.text import printable
from strata_kernels.binary import BinaryError
from strata_kernels.runtime.driver import native_archs
from strata_matrix import parse_archs, parse_driver


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a wheel, library, cubin, fatbin, folder or installed package"
    )
    parser.add_argument(
        "--arch", required=True, action="append", metavar="LIST", help="such as sm75, '7.5;8.6', Ampere, all or native"
    )
    parser.add_argument(
        "--driver", metavar="VERSION", help="a CUDA version (12.4) or a driver's (550.54); default: any new enough"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    archs = parse_archs(" ".join(args.arch), native_archs)
    driver = None if args.driver is None else parse_driver(args.driver)
    subjects: list[Subject] = []
    errors: list[str] = []
    for argument in (each for path in args.paths for each in expand(path)):
        try:
            subjects.append(read_subject(argument))
        except BinaryError as error:
            errors.append(printable(str(error)))
    errors += [error for subject in subjects for error in subject.errors]
    served = not errors and all(subject.judge(arch.number, driver) for subject in subjects for arch in archs)

    if args.json:
        report = {
            "served": served,
            "archs": [arch.name for arch in archs],
            "driver": driver and str(driver),
            "subjects": [subject_json(subject, archs, driver) for subject in subjects],
            "errors": errors,
        }
        print(json.dumps(report, indent=2))
    elif text := "\n\n".join(filter(None, ("\n".join(subject_lines(each, archs, driver)) for each in subjects))):
        print(text, flush=True)
    for line in errors:
        print(f"error: {line}", file=sys.stderr)
    return 2 if errors else 0 if served else 1
