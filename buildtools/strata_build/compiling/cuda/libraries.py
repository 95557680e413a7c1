"""Builds one CUDA library with a C interface for a cell."""

from pathlib import Path
from typing import Any

from strata_build.compiling.cuda.linking import Linking, link
from strata_build.compiling.cuda.objects import INCLUDE, Workspace
from strata_build.compiling.cuda.shipping import Demands, compile_all, is_relocatable, shipped, undefined
from strata_build.compiling.tools import Outcome, Tools
from strata_build.execution.processes import CompileError
from strata_build.project import CudaLibrary
from strata_build.project.model import macro_header
from strata_build.toolchains import cuda_toolchain
from strata_kernels.format.entries import Library, label
from strata_matrix import Cell


def build_library(library: CudaLibrary, defines: dict[str, Any], folder: Path, cell: Cell, tools: Tools) -> Outcome:
    arch, toolchain = cell.arch, cuda_toolchain(cell)
    row = Library(library.name, label(library.name, defines), defines)
    if absent := library.why_left_out(arch, toolchain.version, defines):
        return Outcome((row._replace(left_out=absent),))

    target = arch.triton_target if library.arch_specific else f"sm_{arch.number}"
    workspace, own = _workspace(library, defines, folder, cell), library.flags_for(arch, defines)
    common = [*(f"-I{link}" for link in workspace.include), "-include", *workspace.forced]

    def flags(source: str) -> list[str]:
        if source.endswith(".cu"):
            return ["-O3", f"-std={library.std}", "-Xcompiler=-fPIC,-fno-gnu-unique", *own, *common]
        return ["-O3", "-fPIC", *[f"-std={library.std}"] * (not source.endswith(".c")), *library.host_flags, *common]

    packaged = library.packaged_libraries
    paths = tuple(place.path for place in packaged)
    linking = Linking(cell, toolchain, target, is_relocatable(own), library.nvidia_libraries, paths)
    try:
        objects = compile_all(
            workspace, [f"project/{source}" for source in library.sources], flags, cell, target, tools
        )
        linked = link(objects, linking, tools)
        if linked.facts["unresolved"] and not library.allow_undefined:
            raise CompileError(
                f"{undefined(linked.facts['unresolved'], linking, tools)} Add its source, list its library under "
                "`libraries`, or set allow-undefined = true if the loader supplies it."
            )
    except CompileError as error:
        return Outcome(failure=f"{row.label} does not compile for {arch}:\n    {error}")
    row = row._replace(packaged=tuple((str(place.package), place.within) for place in packaged))
    demands = Demands(library.rules.instructions(arch, defines), library.min_cuda)
    try:
        return shipped(row, objects, linked, linking, demands, tools)
    except CompileError as error:
        return Outcome(failure=f"{row.label} cannot ship in {cell}. {error}")


def _workspace(library: CudaLibrary, defines: dict[str, Any], folder: Path, cell: Cell) -> Workspace:
    links = {"project": folder, **{f"include{index}": place.path for index, place in enumerate(library.include)}}
    links["shipped"] = INCLUDE
    macros = {"STRATA_ARCH": cell.arch.number * 10, "STRATA_SHARED_LIMIT": cell.arch.shared_limit, **defines}
    return Workspace(cuda_toolchain(cell), links, tuple(links), ("macros.h",), {"macros.h": macro_header(macros)})
