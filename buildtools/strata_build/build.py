"""One build, from a project to its wheels: all of them, or none."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from strata_build.compilers.front_ends import FrontEnds
from strata_build.compilers.outcomes import Outcome, group_warnings
from strata_build.compilers.tools import Tools, local_tools
from strata_build.errors import BuildError, InputError
from strata_build.execution.progress import Progress
from strata_build.kinds.protocol import BuildInputs, Plan
from strata_build.kinds.table import KINDS
from strata_build.project import SHIPPED_PROJECT, Project
from strata_build.project.extras import extras_without_wheels
from strata_build.project.reading import only_on
from strata_build.project.recordings import Recording, is_recording, read_recording
from strata_build.release.gathering import held_in
from strata_build.store import made_by_this_thread
from strata_build.store.files import locked_folder, remove_abandoned, write_atomically
from strata_build.toolchains import cuda_toolchain
from strata_build.wheels.caches import cell_wheel, top_wheel
from strata_build.wheels.provenance import cell_toolchain
from strata_build.wheels.reasons import public_reason
from strata_build.wheels.runtime import runtime_wheel
from strata_build.wheels.setuptools_runner import Wheel
from strata_kernels.format.entries import KernelBlock, LeftOut, Library, Row, Variant
from strata_kernels.format.manifest import FILE_NAME
from strata_kernels.format.manifest_writer import write_manifest
from strata_kernels.format.signature import canonical
from strata_kernels.processes.children import DEFAULT_TIME_LIMIT, EXTENSION_TIME_LIMIT
from strata_kernels.processes.limits import machine_capacity
from strata_matrix import BUILD_PLATFORM, Cell, Platform

Task = tuple[str, Callable[[], Outcome]]


@dataclass(frozen=True)
class Built:
    wheels: tuple[Path, ...]
    warnings: tuple[str, ...]
    compiled: int
    cached: int


def build_wheels(
    project: Project,
    cells: Sequence[Cell],
    out: Path,
    *,
    jobs: int | None = None,
    time_limit: int | None = None,
    scheduler: str | None = None,
    platforms: Sequence[Platform] = (),
) -> Built:
    """Compiles a project's kernels, and writes a wheel for each cell and platform, and the main wheel, into `out`.

    Args:
        project: From `read_project`.
        cells: The cells to build, such as `project.cells`.
        out: The folder for the wheels.
        jobs: How many compilers run at once. By default, as many as the machine holds.
        time_limit: Seconds for each compile. By default 600, or 3600 in a project that has extensions.
        scheduler: The address of a Dask scheduler to send the compile jobs to.
        platforms: By default, the project's. Each cell is built for those of them that have its arch.

    Raises:
        InputError: The project is wrong.
        BuildError: The build failed. It lists every failure, and no wheel is written.
    """
    for cell in cells:
        cuda_toolchain(cell)  # a wrong STRATA_BUILD_CUDA12_HOME is refused before any work
    _ = project.version  # so is a dynamic version that cannot be found
    recording = read_recording(project.recordings)
    time_limit = time_limit or (
        EXTENSION_TIME_LIMIT if project.extensions or recording.compiled_sources else DEFAULT_TIME_LIMIT
    )
    if not jobs:
        capacity = machine_capacity()
        jobs = capacity.jobs
        print(f"Building with --jobs {jobs} ({capacity})", file=sys.stderr)
    try:
        with _workshop(project, jobs, time_limit, scheduler) as (tools, front_ends, pool):
            wanted = {cell: _platforms_of(cell, project, platforms) for cell in cells}
            return _build(BuildInputs(project, recording, tools, front_ends), wanted, out, pool)
    except OSError as error:
        raise BuildError(
            f"The build could not use the disk: {error}. Free some space or fix the permissions, and build again. "
            "The work that was finished is kept."
        ) from error


def _platforms_of(cell: Cell, project: Project, asked: Sequence[Platform]) -> list[Platform]:
    # Our own wheels come one to a cell unless more are asked for, so that all in a folder can be installed together.
    default = [cell.platform] if project.folder == SHIPPED_PROJECT else project.platforms
    if found := [each for each in cell.platforms if each in (asked or default)]:
        return found
    if asked:
        raise InputError(f"{only_on(cell)}. Ask for that platform, or don't ask for {cell.arch}.")
    return [cell.platform]


@contextlib.contextmanager
def _workshop(
    project: Project, jobs: int, time_limit: int, scheduler: str | None
) -> Iterator[tuple[Tools, FrontEnds, ThreadPoolExecutor]]:
    """The threads only wait for compilers. On the way out, the compilers are stopped first, which frees them."""
    with contextlib.ExitStack() as last, contextlib.ExitStack() as compilers:
        tools = compilers.enter_context(local_tools(time_limit, jobs))
        threads = jobs
        if scheduler:
            from strata_build.compilers.remote import RemoteWorkers
            from strata_build.execution.cluster import connect

            cluster = compilers.enter_context(connect(scheduler, time_limit))
            print(f"Compile jobs go to {scheduler}: {cluster.threads or 'waiting for'} worker threads", file=sys.stderr)
            remote = RemoteWorkers(cluster, time_limit, tools.triton, tools.cuda)
            tools = replace(tools, triton=remote, cuda=remote)
            threads += cluster.jobs_in_flight
        front_ends = last.enter_context(contextlib.closing(FrontEnds(project, tools.store, tools.children)))
        pool = last.enter_context(ThreadPoolExecutor(threads))
        compilers.callback(tools.children.stop)
        compilers.callback(pool.shutdown, wait=False, cancel_futures=True)
        yield tools, front_ends, pool


def _build(inputs: BuildInputs, cells: dict[Cell, list[Platform]], out: Path, pool: ThreadPoolExecutor) -> Built:
    project, recording, tools, _ = inputs
    archs = list(dict.fromkeys(cell.arch for cell in cells))
    planned = pool.map(lambda arch: [kind.plan(inputs, arch) for kind in KINDS], archs)
    plans = dict(zip(archs, planned, strict=True))
    for cell in cells:
        summary = ", ".join(plan.summary for plan in plans[cell.arch] if plan.summary)
        print(f"{cell}: {summary or 'nothing'} to build", file=sys.stderr)

    # They need no image. Started first, they leave no core idle at the end.
    hosts = dict.fromkeys(each for listed in cells.values() for each in listed)
    is_ours = project.folder == SHIPPED_PROJECT
    runtimes = [pool.submit(runtime_wheel, each, tools) for each in hosts if is_ours]
    # Host code comes first: it takes longest.
    tasks: dict[tuple[Cell, Platform | None], list[Task]] = {}
    for cell, platforms in cells.items():
        tasks |= {(cell, each): _host_tasks(plans[cell.arch], cell, each) for each in platforms}
        tasks[cell, None] = _device_tasks(plans[cell.arch], cell)
    progress = Progress(sum(map(len, tasks.values())))
    futures = {key: [pool.submit(_watched, *task, progress) for task in listed] for key, listed in tasks.items()}
    progress.follow(future for listed in futures.values() for future in listed)
    outcomes = {key: [future.result() for future in listed] for key, listed in futures.items()}
    for cell in cells:
        outcomes[cell, None][:0] = [plan.ready for plan in plans[cell.arch]]

    # Both cells of an arch tend to fail alike.
    every = [outcome for listed in outcomes.values() for outcome in listed]
    if failures := list(dict.fromkeys(outcome.failure for outcome in every if outcome.failure)):
        count = "1 failure" if len(failures) == 1 else f"{len(failures)} failures"
        raise BuildError("\n".join([f"{count}, so no wheel was written:", *(f"- {text}" for text in failures)]))
    warnings = [*_unbuilt_recordings(project, recording), *extras_without_wheels(project)]
    warnings += [text for outcome in every for text in outcome.warnings]
    warnings += group_warnings(each for outcome in every for each in outcome.variant_warnings)

    packing = [
        pool.submit(_pack, project, cell, each, outcomes[cell, each] + outcomes[cell, None], tools)
        for cell, platforms in cells.items()
        for each in platforms
    ]
    wheels = {out / wheel.name: wheel.data for wheel in (future.result() for future in (*packing, *runtimes))}
    with locked_folder(out):  # another build may be adding its cells
        if not is_ours:
            held = held_in(out, project) | {(cell, each) for cell, listed in cells.items() for each in listed}
            top = top_wheel(project, held, tools)
            wheels[out / top.name] = top.data  # it pins the others, so it appears last
        write_atomically(wheels)
    remove_abandoned(out)
    return Built(tuple(wheels), tuple(dict.fromkeys(warnings)), progress.counts["compiled"], progress.counts["cached"])


def _unbuilt_recordings(project: Project, recording: Recording) -> Iterator[str]:
    listed = [path.resolve() for path in project.recordings]
    if listed and not recording.has_kernels:
        yield f"{listed[0].name} is empty, so only declared kernels are built. Fill it with `strata-build record`."
    for path in sorted(project.folder.glob("*.jsonl")):
        if path.resolve() not in listed and is_recording(path):
            yield project.unlisted_recording(path)


def _host_tasks(plans: list[Plan], cell: Cell, platform: Platform) -> list[Task]:
    where = f"{cell.arch}" if platform == BUILD_PLATFORM else f"{cell.arch} on {platform}"
    jobs = (job for plan in plans for job in plan.host_jobs)
    return [(f"{job.name} for {where}", functools.partial(job.run, cell, platform)) for job in jobs]


def _device_tasks(plans: list[Plan], cell: Cell) -> list[Task]:
    jobs = (job for plan in plans for job in plan.device_jobs)
    return [(f"{job.name} for {cell.arch}", functools.partial(job.run, cell)) for job in jobs]


def _watched(name: str, task: Callable[[], Outcome], progress: Progress) -> Outcome:
    before = made_by_this_thread()
    with progress.running(name):
        outcome = task()
    if outcome.failure:
        progress.fail(outcome.failure)
    else:
        progress.count("compiled" if made_by_this_thread() > before else "cached" if outcome.files else "skipped")
    return outcome


def _pack(project: Project, cell: Cell, platform: Platform, outcomes: list[Outcome], tools: Tools) -> Wheel:
    rows = _distinct([_public(row) for outcome in outcomes for row in outcome.rows])
    libraries = [row for row in rows if isinstance(row, Library)]
    cross = platform if platform != BUILD_PLATFORM and any(library.file for library in libraries) else None
    made_by = cell_toolchain(cell, (triton for outcome in outcomes for triton in outcome.tritons), cross)
    files = {name: data for outcome in outcomes for name, data in outcome.files.items()}
    files[FILE_NAME] = write_manifest(project.name, project.version, cell, made_by, rows)
    return cell_wheel(project, cell, platform, files, libraries, made_by, tools)


def _public(row: Row) -> Row:
    if isinstance(row, Library) and row.left_out:
        return row._replace(left_out=public_reason(row.left_out))
    return row._replace(reason=public_reason(row.reason)) if isinstance(row, LeftOut) else row


def _distinct(rows: list[Row]) -> list[Row]:
    """Requests with other lists of configs can end in the same one, and builds of an extension in the same file."""
    variants: dict[str, Variant] = {}
    for row in rows:
        if isinstance(row, Variant):
            launch = row.kernel, row.signature, row.constants, row.environment, row.source, row.ir
            key = canonical([launch, row.config, row.without])
            earlier = variants.setdefault(key, row)
            variants[key] = earlier._replace(tuned_for=sorted({*earlier.tuned_for, *row.tuned_for}))
    blocks = dict.fromkeys(row for row in rows if isinstance(row, KernelBlock))
    libraries = {canonical(row): row for row in rows if isinstance(row, Library)}
    others = (row for row in rows if not isinstance(row, Variant | KernelBlock | Library))
    return [*variants.values(), *blocks, *libraries.values(), *others]
