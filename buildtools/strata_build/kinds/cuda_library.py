"""`[cuda.NAME]`: a CUDA library with a C interface."""

import functools
from pathlib import Path

from strata_build.compilers.linking import Linking, link
from strata_build.compilers.objects import INCLUDE, Workspace
from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.shipping import Compilation, Demands, is_relocatable, shipped, undefined
from strata_build.compilers.tools import Tools
from strata_build.kinds.protocol import BuildInputs, HostJob, Plan
from strata_build.project import CudaLibrary
from strata_build.project.declarations import macro_header
from strata_build.project.fields import combinations
from strata_build.toolchains import CudaToolchain, cuda_toolchain
from strata_kernels.format.entries import Library, label
from strata_kernels.format.signature import Constants
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.kinds import CUDA_LIBRARY
from strata_matrix import BUILD_PLATFORM, Arch, Cell, Platform

NO_WINDOWS_HOST_CODE = (
    "host code cannot be cross-compiled for Windows: nvcc on Linux lays out its types as Linux does, and Windows does "
    "not. Declare its kernels as [kernel.NAME], which runs on every platform"
)


def plan(inputs: BuildInputs, arch: Arch) -> Plan:
    project = inputs.project
    jobs = [
        HostJob(library.name, functools.partial(_build, library, defines, project.folder, inputs.tools))
        for library in project.libraries
        for defines in combinations(library.defines)
    ]
    noun = "CUDA library" if len(jobs) == 1 else "CUDA libraries"
    return Plan(f"{len(jobs)} {noun}" if jobs else "", host_jobs=jobs)


def _build(
    library: CudaLibrary, defines: Constants, folder: Path, tools: Tools, cell: Cell, platform: Platform
) -> Outcome:
    arch = cell.arch
    toolchain = cuda_toolchain(cell).for_host(platform)
    row = Library(CUDA_LIBRARY.name, library.name, label(library.name, defines), defines)
    if absent := library.why_left_out(arch, toolchain.version, defines, platform):
        return Outcome((row._replace(left_out=absent),))
    if platform.is_windows:
        return left_out_of(platform, row, NO_WINDOWS_HOST_CODE)

    target = arch.triton_target if library.arch_specific else f"sm_{arch.number}"
    workspace = workspace_of(library, defines, folder, cell, toolchain)
    own = library.flags_for(arch, defines)
    # Arm's char has no sign, and a library must give the same answers on every host.
    signed = ["-fsigned-char"] if toolchain.is_cross else []
    common = [*(f"-I{link}" for link in workspace.include), "-include", *workspace.forced]

    def flags(source: str) -> list[str]:
        if source.endswith(".cu"):
            return [
                "-O3",
                f"-std={library.std}",
                ",".join(["-Xcompiler=-fPIC,-fno-gnu-unique", *signed]),
                *own,
                *common,
            ]
        std = [f"-std={library.std}"] if not source.endswith(".c") else []
        return ["-O3", "-fPIC", *std, *signed, *library.host_flags, *common]

    packaged = library.packaged_libraries
    paths = tuple(place.path for place in packaged)
    linking = Linking(cell, toolchain, target, is_relocatable(own), library.nvidia_libraries, paths)
    sources = [f"project/{source}" for source in library.sources]
    try:
        objects = Compilation(workspace, flags, cell, target, tools).objects(sources)
        linked = link(objects, linking, tools)
        if linked.facts["unresolved"] and not library.allow_undefined:
            raise CompileError(
                f"{undefined(linked.facts['unresolved'], linking, tools)} Add its source, list its library under "
                "`libraries`, or set allow-undefined = true if the loader supplies it."
            )
    except CompileError as error:
        way_out = (
            f'\n  If its host code is for x86 alone, set only-platform = "{BUILD_PLATFORM}".'
            if toolchain.is_cross
            else ""
        )
        where = f"{arch} on {platform}" if toolchain.is_cross else arch
        return Outcome(failure=f"{row.label} does not compile for {where}:\n    {error}{way_out}")
    row = row._replace(packaged=tuple((str(place.package), place.within) for place in packaged))
    demands = Demands(library.rules.instructions(arch, defines), library.min_cuda)
    try:
        return shipped(row, objects, linked, linking, demands, tools)
    except CompileError as error:
        return Outcome(failure=f"{row.label} cannot ship in {cell}. {error}")


def left_out_of(platform: Platform, row: Library, reason: str) -> Outcome:
    return Outcome((row._replace(left_out=reason),), warnings=(f"{row.name} is left out on {platform}: {reason}.",))


def workspace_of(
    library: CudaLibrary, defines: Constants, folder: Path, cell: Cell, toolchain: CudaToolchain
) -> Workspace:
    links = {"project": folder, **{f"include{index}": place.path for index, place in enumerate(library.include)}}
    links["shipped"] = INCLUDE
    macros = {"STRATA_ARCH": cell.arch.number * 10, "STRATA_SHARED_LIMIT": cell.arch.shared_limit, **defines}
    return Workspace(toolchain, links, tuple(links), ("macros.h",), {"macros.h": macro_header(macros)})
