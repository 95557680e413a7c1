"""`strata-build report`."""

import argparse
import json
from dataclasses import asdict, replace
from pathlib import Path

from strata_build.commands.arguments import read_archs, read_platforms
from strata_build.commands.cells import unpacked
from strata_build.errors import InputError
from strata_build.project.recordings import read_recording
from strata_build.release.wheel_files import WheelFile, find_wheels
from strata_build.report.comparison import compare
from strata_build.report.coverage import Coverage, coverage_of, describe
from strata_build.report.evidence import read_runs
from strata_build.report.model import FORMAT
from strata_build.report.reading import read_report
from strata_build.report.rendering import as_html, as_markdown, as_text
from strata_build.store.files import write_atomically
from strata_matrix import ARCHS


def run(args: argparse.Namespace) -> int:
    archs = read_archs(args.arch) if args.arch else ARCHS
    platforms = read_platforms(args.platform)

    def cell_wheels(locations: list[Path]) -> list[WheelFile]:
        offered = [wheel for wheel in find_wheels(locations) if not platforms or wheel.platform in platforms]
        if found := [wheel for wheel in offered if wheel.cell and wheel.cell.arch in archs]:
            return found
        wanted = " or ".join(map(str, archs)) if args.arch else "any arch"
        if platforms:
            wanted += f" on {' or '.join(map(str, platforms))}"
        places = ", ".join(map(str, locations))
        raise InputError(f"{places}: there is no cell's wheel for {wanted}. Name one, such as NAME_sm75_cu12-*.whl.")

    if args.evidence and not args.evidence.is_dir():
        raise InputError(f"--evidence {args.evidence} is not a folder. Name the one that the tests wrote to.")
    if args.accept and not args.against:
        raise InputError("--accept needs an earlier release to compare with. Add --against.")
    wheels = cell_wheels(args.wheels)
    if args.recording:
        return _report_coverage(args, wheels)
    folders = [args.evidence] if args.evidence else sorted({wheel.path.parent / "evidence" for wheel in wheels})
    report = read_report(wheels, read_runs(folders))
    if args.against:
        report = compare(report, read_report(cell_wheels(args.against)), args.accept)
    if args.html:
        write_atomically({args.html: as_html(report).encode()})
    if args.summary:
        with args.summary.open("a", encoding="utf-8") as file:
            print(as_markdown(report), file=file)
    if args.json:
        print(json.dumps({"format": FORMAT, "ok": not report.failures, **asdict(report)}, indent=2))
    else:
        print(as_text(report, variants=args.variants))
    return 1 if report.failures else 0


def _report_coverage(args: argparse.Namespace, wheels: list[WheelFile]) -> int:
    if args.against or args.html or args.summary or args.variants:
        raise InputError("--recording gives a report of its own. Ask for the other one in a second command.")
    launches = read_recording(args.recording).launches
    found = []
    for wheel in {(each.project, each.cell): each for each in wheels}.values():  # a cell's platforms hold the same
        with unpacked(wheel) as manifest:
            if own := [each for each in launches if manifest.cell.arch.name in each.archs]:
                found.append(coverage_of(manifest, own))
    if not found:
        archs = ",".join(dict.fromkeys(wheel.cell.arch.name for wheel in wheels if wheel.cell))
        raise InputError(
            f"{args.recording[0]} has no launch for an arch of these wheels.",
            command=f"strata-build record --arch {archs} --out {args.recording[0]} -- python WORKLOAD",
        )
    if args.json:
        print(json.dumps({"format": FORMAT, "coverage": list(map(asdict, found))}, indent=2))
        return 0
    alike: dict[str, list[Coverage]] = {}
    for each in found:
        alike.setdefault(repr(replace(each, cell="")), []).append(each)
    for first, *others in alike.values():
        print("\n".join(describe(replace(first, cell=", ".join(each.cell for each in (first, *others))))))
    return 0
