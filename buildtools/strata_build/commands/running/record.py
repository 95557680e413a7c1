"""Run a workload, and write down every Triton launch that it makes."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from strata_build.commands import positive, read_archs
from strata_build.errors import BuildError, InputError
from strata_kernels import DriverError
from strata_kernels.runtime.driver import Device, device
from strata_matrix import Arch, arch_for, cells_for

if TYPE_CHECKING:
    from strata_build.workloads.recording import RecordedRun

_NO_GPU = (
    "Kernels are recorded and not run, so their outputs are uninitialised: a branch on such data may record wrongly."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="what it holds already is kept")
    parser.add_argument("--arch", action="append", metavar="LIST", help="one run for each; default: this GPU's")
    parser.add_argument("--sm-count", type=_counts, metavar="N[,N]", help="one run for each; default: a typical card's")
    parser.add_argument("--no-gpu", action="store_true", help="run on the CPU even if there is a GPU")
    parser.add_argument("--replace", action="store_true", help="drop what the file holds for these archs")
    parser.add_argument("--merge", action="append", default=[], type=Path, metavar="FILE", help="add this recording")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("command", nargs="*", metavar="-- COMMAND", help="the workload: python workload.py, or pytest")


def _counts(text: str) -> list[int]:
    return [positive(count) for count in text.replace(",", " ").split()]


def run(args: argparse.Namespace) -> int:
    from strata_build.project.recordings import merge, read_launches
    from strata_build.store.files import write_atomically
    from strata_build.workloads import check_command

    kept = read_launches([args.out] if args.out.exists() else [])
    merged = read_launches(args.merge)
    runs: list[RecordedRun] = []
    warnings: list[str] = []
    if args.command or not args.merge:
        check_command(args.command)
        gpu = None if args.no_gpu else _real_card()
        archs = _archs(args, gpu)
        for arch in archs:
            runs += _record_arch(args, arch, gpu, warnings)
        if args.replace and all(each.launches and not each.status for each in runs):
            remaining = (replace(launch, archs=launch.archs - {arch.name for arch in archs}) for launch in kept)
            kept = [launch for launch in remaining if launch.archs]
    launches = merge([*kept, *merged, *(launch for each in runs for launch in each.launches)])
    if launches:
        write_atomically({args.out: "".join(f"{launch.line()}\n" for launch in launches).encode()})

    refusals = sorted({refusal for each in runs for refusal in each.refusals})
    for warning in (*warnings, *refusals):
        print(f"warning: {warning}", file=sys.stderr)
    kernels = len({launch.function for launch in launches})
    summary = {"out": str(args.out), "launches": len(launches), "kernels": kernels}
    text = (
        f"Wrote {args.out}. Kernels: {kernels}, distinct launches: {len(launches)}."
        if launches
        else "Nothing was recorded."
    )
    print(json.dumps(summary | {"warnings": warnings, "not_recorded": refusals}, indent=2) if args.json else text)
    if failed := next((each for each in runs if each.status), None):
        raise BuildError(f"The workload ended with status {failed.status}. What it launched until then is kept.")
    if not all(each.launches for each in runs):
        raise BuildError(
            "The workload launched no Triton kernel that can be recorded. It must run on Python 3.11 or later, "
            "without -I, -E or -S, and pass PYTHONPATH on to its child processes."
        )
    return 0


def _real_card() -> Device | None:
    try:
        return device(0)
    except (DriverError, ImportError):
        return None


def _archs(args: argparse.Namespace, gpu: Device | None) -> tuple[Arch, ...]:
    own = arch_for(gpu.number) if gpu else None
    if not args.arch and not own:
        raise InputError("There is no GPU here to take the arch from. Name the archs to record for: --arch sm75,sm90")
    archs = (own,) if own and not args.arch else read_archs(args.arch)
    cells_for(archs)
    return archs


def _record_arch(args: argparse.Namespace, arch: Arch, gpu: Device | None, warnings: list[str]) -> "list[RecordedRun]":
    from strata_build.workloads.recording import moving_constants, record_run

    # The GPU can stand in for a card whose instructions it has and whose tiles it can hold.
    on_gpu = gpu is not None and gpu.number >= arch.number and gpu.shared_limit >= arch.shared_limit
    card = gpu if gpu and gpu.number == arch.number else Device.typical(arch)

    def record(sm_count: int) -> "RecordedRun":
        how = "on the GPU." if on_gpu else f"with no GPU. {_NO_GPU}"
        print(f"Recording {arch} as a {card.name} with {sm_count} SMs, {how}", file=sys.stderr, flush=True)
        return record_run(args.command, card._replace(sm_count=sm_count), on_gpu=on_gpu)

    counts = list(dict.fromkeys(args.sm_count or [card.sm_count]))
    runs = [record(count) for count in counts]
    if runs[0].read_sm_count and not runs[0].status:
        if len(runs) == 1:
            print("The workload reads the SM count. It runs once more, to see what depends on it.", file=sys.stderr)
        # Fewer, since a kernel may count on all its blocks running at once.
        other = runs[1] if len(runs) > 1 else record(counts[0] // 3 | 1)
        for function, names in moving_constants(runs[0], other).items():
            warnings.append(
                f"{function}: {', '.join(names)} moves with the SM count, so an {arch} card with other than "
                f"{' or '.join(map(str, counts))} SMs may miss. List the counts that you serve in --sm-count."
            )
    return runs
