"""Makes a cell's rows of a recorded run: each object, and the library or device code that comes of it."""

import functools
import io
import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from strata_build.compilers.linking import Linking, link
from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.shipping import Demands, UnfitError, is_relocatable, shipped, undefined
from strata_build.compilers.tools import Tools
from strata_build.errors import InputError
from strata_build.kinds.compiler_run.compiling import RepeatedCompile, compile_recorded, packaged_path
from strata_build.kinds.cuda_library import left_out_of
from strata_build.kinds.protocol import BuildInputs, HostJob, Plan
from strata_build.project import Project
from strata_build.store import Entry, all_at_once, digest, key_of
from strata_build.toolchains import CudaToolchain, cuda_toolchain
from strata_kernels.audit.text import counted
from strata_kernels.binary.reader import read_stream
from strata_kernels.format.compiler_runs import DUMPS, PROBES, PRODUCTS, CompilerStep, Details
from strata_kernels.format.entries import Library
from strata_kernels.format.manifest import RUNS
from strata_kernels.format.recording import CompilerRun, RecordedLink
from strata_kernels.interop.compilers.steps import compile_step, public_text
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.kinds import COMPILER_RUN
from strata_matrix import BUILD_PLATFORM, Arch, Cell, Platform, Target

# A program's own link may leave a symbol to its loader, but would have found these.
_OF_A_RUNTIME = re.compile(r"_Z(T[VIST])?N?K?S[tabsiod]|__cxa|__cuda|cuda[A-Z]")
_ASKS_FOR_REPORT = re.compile(r"^-res-usage|^-Xptxas=(.*[, ])?(-v|--verbose)\b")
_NO_LINK = {
    "registers": 0,
    "spills": 0,
    "static_shared": 0,
    "kernels": {},
    "needed": [],
    "undefined": [],
    "versions": [],
}


class RepeatedRun(NamedTuple):
    compiles: list[RepeatedCompile]
    step: CompilerStep  # the last, which gives the output
    output: Entry
    linking: Linking

    @classmethod
    def unlinked(cls, compiled: RepeatedCompile, linking: Linking) -> "RepeatedRun":
        return cls([compiled], compiled.step, Entry(_NO_LINK, compiled.entry.data), linking)


def plan(inputs: BuildInputs, arch: Arch) -> Plan:
    runs = [run for run in inputs.recording.of(CompilerRun) if arch.name in run.archs]
    jobs = [HostJob(run.name, functools.partial(_outcome, run, inputs.project, inputs.tools)) for run in runs]
    return Plan(counted(len(jobs), "compiler run") if jobs else "", host_jobs=jobs)


def build_run(run: CompilerRun, folder: Path, cell: Cell, tools: Tools) -> RepeatedRun:
    """Raises CompileError, or InputError if the run's files are not here."""
    toolchain = cuda_toolchain(cell)
    compiles = all_at_once(
        [functools.partial(compile_recorded, each, folder, toolchain, tools) for each in run.compiles]
    )
    flags = [flag for each in run.compiles for flag in each.flags]
    linking = Linking(cell, toolchain, _target(flags, cell.arch), False, (), (), shares_runtime=True, is_as_given=True)
    if not run.link:
        return RepeatedRun.unlinked(compiles[0], linking)
    linking = _with_libraries(linking, run.link, is_relocatable(flags))
    linked = link([each.entry for each in compiles], linking, tools)
    if missing := list(filter(_OF_A_RUNTIME.match, linked.facts["unresolved"])):
        raise UnfitError(f"{undefined(missing, linking, tools)} So the library would not load.")
    inputs = [digest(each.entry.data) if each.step.product == "object" else each.step.key for each in compiles]
    return RepeatedRun(
        compiles, CompilerStep(run.link.tool, "library", run.link.flags, inputs, run.name), linked, linking
    )


def _target(flags: Sequence[str], arch: Arch) -> str:
    """The newest of the command's own that runs on the arch."""
    named = re.findall(
        r"(?:sm|compute)_\d+[af]?", " ".join(each for each in flags if re.match("-(arch|(gen)?code)", each))
    )
    usable = [target for target in map(Target.parse, named) if not target.why_not(arch.number, ptx=True)]
    return str(max(usable, default=Target(arch.number)))


def _with_libraries(linking: Linking, recorded: RecordedLink, has_device_link: bool) -> Linking:
    names = [flag.removeprefix("-l") for flag in recorded.flags if flag.startswith("-l")]
    nvidia = tuple(name for name in names if name in linking.cell.cuda.libraries and name != "cudart")
    packaged = tuple(map(packaged_path, recorded.packaged))
    if absent := [path for path in packaged if not path.is_file()]:
        raise InputError(f"there is no {absent[0]}. Install the release of that package that was recorded")
    links_device_code = has_device_link and recorded.tool == "nvcc"
    return replace(linking, is_relocatable=links_device_code, nvidia=nvidia, packaged=packaged)


def _outcome(run: CompilerRun, project: Project, tools: Tools, cell: Cell, platform: Platform) -> Outcome:
    if platform != BUILD_PLATFORM:
        return left_out_of(platform, _absent(run), f"runs of the compiler are built for {BUILD_PLATFORM} alone")
    try:
        built = build_run(run, project.folder, cell, tools)
        objects = [each for each in built.compiles if run.link and each.step.product == "object"]
        parts = [RepeatedRun.unlinked(each, built.linking) for each in objects]
        whole = _shipped(built, tools)
        outcomes = [*(_shipped(part, tools) for part in parts), whole]
    except InputError as error:
        return Outcome(failure=f"{run.origin}: {run.name} cannot be built: {error}.")
    except CompileError as error:
        if not (isinstance(error, UnfitError) and project.leave_out_unbuildable):
            return Outcome(failure=f"{run.name} ({run.origin}) cannot be built for {cell}:\n    {error}")
        reason = " ".join(str(error).split())
        warning = f"{run.name} is left out of {cell}: {reason}"
        return Outcome((_absent(run)._replace(left_out=reason),), warnings=(warning,))
    # An object's kernels are listed with its library.
    rows = (*(outcome.rows[0] for outcome in outcomes[:-1]), *whole.rows)
    return Outcome(rows, {name: data for each in outcomes for name, data in each.files.items()}, whole.warnings)


def _absent(run: CompilerRun) -> Library:
    """The command finds it if its source is in the recording."""
    first = run.compiles[0]
    place = first.folders[0]
    text = first.embedded.get(f"{place.get('embedded')}/{first.source}", "") if isinstance(place, dict) else ""
    source = public_text(text.encode(errors="surrogateescape"))
    return _row(compile_step(first.tool, first.product, first.flags, first.source, source))


def _row(step: CompilerStep) -> Library:
    name = re.sub(r"[^\w.+-]", "_", step.name, flags=re.ASCII)
    return Library(COMPILER_RUN.name, f"{step.key}-{name}", f"the {step.product} from {name}", {})


def _shipped(built: RepeatedRun, tools: Tools) -> Outcome:
    cell = built.linking.cell
    toolchain = built.linking.toolchain
    data = built.output.data
    images = read_stream(io.BytesIO(data), built.step.name).images
    usable = [image for image in images if not image.target.why_not(cell.arch.number, ptx=image.kind == "ptx")]
    if images and not usable:
        raise UnfitError(f"It holds only {', '.join(sorted(set(map(str, images))))}, which cannot run on {cell.arch}.")
    own = (
        built.compiles
        if built.step.product != "library"
        else [each for each in built.compiles if each.step.product == "library"]
    )
    steps = [each.step for each in own] + ([built.step] if built.step.product == "library" else [])
    dumps = _dumps(data, toolchain, tools) if built.step.product == "cubin" else {}
    details = Details(steps, "".join(map(_said, own)), _answers(toolchain, tools), dumps)
    attached = [json.dumps(each).encode() for each in (details, *(each.reads for each in own))]
    names = [f"{RUNS}/{digest(each)[:16]}.json" for each in attached]
    files = dict(zip(names, attached, strict=True))
    row = _row(built.step)._replace(
        file=f"{RUNS}/{digest(data)[:16]}{PRODUCTS[built.step.product]}",
        attached=tuple((name, digest(files[name])) for name in names),
    )
    objects = [each.entry for each in built.compiles]
    outcome = shipped(row, objects, built.output, built.linking, Demands(min_cuda=toolchain.version), tools)
    first, *blocks = outcome.rows
    assert isinstance(first, Library)
    if usable and all(image.kind == "ptx" for image in usable):
        first = first._replace(driver_floor=first.ptx_driver_floor)
    return Outcome((first, *blocks), outcome.files | files, outcome.warnings)


def _said(compiled: RepeatedCompile) -> str:
    """Some programs read ptxas's report, to see whether a kernel spills."""
    lines = compiled.entry.facts["report"].splitlines(keepends=True)
    is_asked = any(map(_ASKS_FOR_REPORT.search, compiled.step.flags))
    return "".join(line for line in lines if is_asked or line.startswith("ptxas warning"))


def _answers(toolchain: CudaToolchain, tools: Tools) -> dict[str, str]:
    def make() -> Entry:
        programs = {name: toolchain.tool(name) for name in PROBES} | {"c++": toolchain.host.tool("g++")}
        asked = ((name, flag) for name in PROBES for flag in PROBES[name])
        return Entry(
            {f"{name} {flag}": _output_of([str(programs[name]), flag], toolchain, tools) for name, flag in asked}
        )

    return tools.store.produce(
        key_of("probes", toolchain.fingerprint, toolchain.host.component.fingerprint), make
    ).facts


def _dumps(cubin: bytes, toolchain: CudaToolchain, tools: Tools) -> dict[str, str]:
    def make() -> Entry:
        with tempfile.NamedTemporaryFile(prefix="strata-", suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            program = str(toolchain.tool("cuobjdump"))
            return Entry({flag: _output_of([program, flag, file.name], toolchain, tools) for flag in DUMPS})

    return tools.store.produce(key_of("dumps", toolchain.fingerprint, digest(cubin)), make).facts


def _output_of(command: list[str], toolchain: CudaToolchain, tools: Tools) -> str:
    status, output = tools.children.run(command, cwd=Path("/"), env=toolchain.env)
    if status:
        raise CompileError(f"{Path(command[0]).name} {command[1]} failed: {output.strip()[-300:]}")
    return output
