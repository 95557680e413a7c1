"""`strata-build record`."""

import argparse
import functools
import json
import operator
import sys
from pathlib import Path

from strata_build.commands.arguments import asks_for_all, read_archs
from strata_build.errors import BuildError, InputError
from strata_build.execution.interrupts import Interrupts
from strata_build.project import Project
from strata_build.project.cleaning import Cleaned, cleaned
from strata_build.project.files import find_settings
from strata_build.project.reading import project_if_any
from strata_build.project.recordings import Recording, read_recording
from strata_build.store.files import locked_folder, write_atomically
from strata_build.workloads.recording import RecordedRun, moving_constants, record_run
from strata_build.workloads.running import Workload
from strata_kernels import DriverError
from strata_kernels.format.recording import CompilerRun
from strata_kernels.interop.extensions.describing import project_of
from strata_kernels.runtime.driver import Device, device
from strata_matrix import BUILD_PLATFORM, Arch, arch_for, cells_for
from strata_matrix.cards import parse_card

_MOST_SHOWN = 10
_NO_GPU = (
    "Kernels are recorded and not run, so their outputs are uninitialised. If the workload branches on such data, "
    "add --interpret."
)


def run(args: argparse.Namespace) -> int:
    project = _project_of(args)
    args.out = args.out or _first_recording(project)
    if args.check and (args.replace or args.merge):
        raise InputError("--check changes no file, so it takes neither --replace nor --merge.")
    old = read_recording([args.out] if args.out.exists() else [])  # a damaged file is refused before any work
    merged = read_recording(args.merge)
    runs: list[RecordedRun] = []
    warnings: list[str] = []
    replaced: set[str] = set()
    with Interrupts() as interrupts:
        try:
            if args.command or not args.merge:
                workload = Workload.of(args.command, project)
                gpu = None if args.no_gpu else _real_card()
                cards = _cards(args, project, gpu)
                for listed in cards.values():
                    _record_arch(args, workload, project, listed, gpu, runs, warnings, interrupts)
                if args.replace and all(each.recording.has_kernels and not each.status for each in runs):
                    replaced = {arch.name for arch in cards}
        finally:
            new = functools.reduce(operator.or_, (each.recording for each in runs), merged)
            whole, dropped = Cleaned(old, []) if args.check else _save(args.out, new, replaced)

    if args.check:
        _check_runs(runs, "So the recording could not be checked.")
        return _check_current(args, project, cleaned(new, project_of(args.out)).recording)
    warnings += dropped
    refusals = sorted({refusal for each in runs for refusal in each.refusals})
    warnings += sorted({warning for each in runs for warning in each.warnings})
    if project and whole.has_kernels and args.out.resolve() not in [path.resolve() for path in project.recordings]:
        warnings.append(project.unlisted_recording(args.out))
    for warning in (*warnings, *refusals):
        print(f"warning: {warning}", file=sys.stderr)
    kernels = len({launch.function for launch in whole.launches})
    launches = len(whole.launches)
    summary = {"out": str(args.out), "launches": launches, "kernels": kernels, "extensions": len(whole.extensions)}
    compiler_runs = len(whole.of(CompilerRun))
    summary |= {"compiler_runs": compiler_runs} if compiler_runs else {}
    text = f"Wrote {args.out}. Kernels: {kernels}, distinct launches: {launches}"
    text += f", extensions: {len(whole.extensions)}" if whole.extensions else ""
    text += f", compiler runs: {compiler_runs}." if compiler_runs else "."
    text = text if whole.has_kernels else "Nothing was recorded."
    print(json.dumps(summary | {"warnings": warnings, "not_recorded": refusals}, indent=2) if args.json else text)
    _check_runs(runs, "What it launched until then is kept.")
    return 0


def _check_current(args: argparse.Namespace, project: Project | None, fresh: Recording) -> int:
    """The files may hold more, such as another workload's launches."""
    listed = [path.resolve() for path in project.recordings] if project else []
    files = listed if args.out.resolve() in listed else [args.out]
    lacking = read_recording(filter(Path.exists, files)).lacking(fresh)
    if args.json:
        print(json.dumps({"out": str(args.out), "ok": not lacking, "lacking": lacking}, indent=2))
    if lacking:
        shown = [*lacking[:_MOST_SHOWN], *([f"and {len(lacking) - _MOST_SHOWN} more"] if lacking[_MOST_SHOWN:] else [])]
        raise BuildError(
            "\n  ".join([f"{args.out} is out of date. The workload needs these, which it lacks:", *shown])
            + "\nRecord again without --check, and commit the file."
        )
    if not args.json:
        print(f"{args.out} holds all that the workload launches.")
    return 0


def _check_runs(runs: list[RecordedRun], after_failure: str) -> None:
    if failed := next((each for each in runs if each.status), None):
        raise BuildError(f"The workload ended with status {failed.status}. {after_failure}")
    if not all(each.recording.has_kernels for each in runs):
        raise BuildError(
            "The workload launched no Triton kernel that can be recorded, and compiled no CUDA code. It must run "
            "on Python 3.11 or later, without -I, -E or -S, and pass PYTHONPATH on to its child processes. If it keeps "
            "what it compiles, empty that cache."
        )


def _save(out: Path, new: Recording, replaced: set[str]) -> Cleaned:
    """The file is read again under a lock, since another `record` may have written it meanwhile."""
    target = out.resolve()
    with locked_folder(target.parent):
        old = read_recording([out] if out.exists() else [])
        whole = cleaned(old.without(replaced) | new, project_of(out))
        if new.has_kernels or new.notes or whole.recording.text() != old.text():
            write_atomically({target: whole.recording.text().encode()})
    return whole


def _project_of(args: argparse.Namespace) -> Project | None:
    """The project that the recording is for. If nothing is needed of it, its faults are for `wheel` to explain."""
    folders = [args.out.absolute().parent, Path()] if args.out else [Path()]
    if not (file := next(filter(None, map(find_settings, folders)), None)):
        return None
    try:
        return project_if_any(file)
    except InputError as error:
        if not (args.out and (args.command or args.merge)):
            raise
        print(f"warning: the project's cards and import-paths are passed over. {error}", file=sys.stderr)
        return None


def _first_recording(project: Project | None) -> Path:
    if not project:
        raise InputError("This folder has no project. Name the recording with --out, or run `strata-build init`.")
    if not project.recordings:
        raise project.error("cache.launches", 'it lists no recording. Add launches = ["launches.jsonl"].')
    return project.recordings[0]


def _real_card() -> Device | None:
    try:
        return device(0)
    except (DriverError, ImportError):
        return None


def _cards(args: argparse.Namespace, project: Project | None, gpu: Device | None) -> dict[Arch, list[Device]]:
    """For each arch, the cards that were named, or else this GPU or a typical card."""
    names = [name for text in args.card or () for name in text.split(",") if name.strip()]
    named = [parse_card(name) for name in names] or (project.cards if project else ())
    own = arch_for(gpu.number) if gpu else None
    published = list(dict.fromkeys(cell.arch for cell in project.cells)) if project else []
    of_named = [arch_for(card.number) for card in named]
    of_card_option = of_named if names else []
    archs: list[Arch | None]
    if published and asks_for_all(args.arch):
        archs = [*published, *of_card_option]
    elif args.arch:
        platforms = project.platforms if project else (BUILD_PLATFORM,)
        archs = [*read_archs(args.arch, platforms), *of_card_option]
    elif of_named:
        archs = of_named
    elif published and not own:
        archs = [*published]
    else:
        archs = [own]
    found: dict[Arch, list[Device]] = {}
    for arch in archs:
        if not arch:
            raise InputError(
                "There is no GPU here to take the arch from. Name the archs to record for: --arch sm75,sm90"
            )
        cards = [
            Device.typical(arch, card.sm_count)._replace(name=card.name) for card in named if card.number == arch.number
        ]
        cards = cards or [gpu if gpu and arch == own else Device.typical(arch)]
        sized = (card._replace(sm_count=count) for card in cards for count in args.sm_count or [card.sm_count])
        found[arch] = list(dict.fromkeys(sized))
    cells_for(found)
    return found


def _record_arch(
    args: argparse.Namespace,
    workload: Workload,
    project: Project | None,
    cards: list[Device],
    gpu: Device | None,
    runs: list[RecordedRun],
    warnings: list[str],
    interrupts: Interrupts,
) -> None:
    """Adds each run to `runs` as it ends, so that an interruption loses none."""
    first = cards[0]
    arch = f"sm{first.number}"
    # The GPU can stand in for a card whose instructions it has and whose tiles it can hold.
    on_gpu = gpu is not None and gpu.number >= first.number and gpu.shared_limit >= first.shared_limit
    how = "Kernels run on the simulator." if args.interpret else _NO_GPU
    how = "on the GPU." if on_gpu else f"with no GPU. {how}"

    def record(card: Device, *, is_kept: bool = True) -> RecordedRun:
        print(f"Recording {arch} as a {card.name} with {card.sm_count} SMs, {how}", file=sys.stderr, flush=True)
        result = record_run(
            workload,
            card,
            interrupts=interrupts,
            on_gpu=on_gpu,
            interprets=args.interpret,
            folder=project_of(args.out),
            project=project,
        )
        if is_kept:
            runs.append(result)
        if result.interrupted:
            raise KeyboardInterrupt
        return result

    by_count = {card.sm_count: record(card) for card in cards}
    base, *others = by_count.values()
    if base.read_sm_count and not base.status:
        if not others:
            print("The workload reads the SM count. It runs once more, to see what depends on it.", file=sys.stderr)
        # Fewer, since a kernel may count on all its blocks running at once.
        other = others[0] if others else record(first._replace(sm_count=first.sm_count // 3 | 1), is_kept=False)
        for function, names in moving_constants(base, other).items():
            warnings.append(
                f"{function}: {', '.join(names)} moves with the SM count, so an {arch} card with other than "
                f"{' or '.join(map(str, by_count))} SMs may miss. List the cards that you serve in --card, or their "
                "counts in --sm-count."
            )
