"""Builds one CUDA library for a cell, and gates it."""

from pathlib import Path
from typing import Any

from strata_build.compiling import gates
from strata_build.compiling.cuda.objects import INCLUDE, Workspace, compile_object
from strata_build.compiling.ptx import uses_tensor_cores
from strata_build.compiling.tools import Outcome, Tools
from strata_build.compiling.triton.lowering import BY_HAND
from strata_build.execution.processes import CompileError
from strata_build.project import CudaLibrary
from strata_build.store import Entry, digest, key_of
from strata_build.toolchains import cuda_toolchain
from strata_kernels.audit.inspection import why_too_large, why_wrong_target
from strata_kernels.binary import read_binary, undefined_symbols
from strata_kernels.format.entries import Library, label
from strata_matrix import Cell, Version, newest_ptx, ptx_driver_floor
from strata_matrix.bugs import bugs_of

_PRELOAD = Path(__file__).with_name("preload.cpp")
# The C++ runtime is linked in, since the locked compiler's is newer than a manylinux_2_28 system's.
_LINK_FLAGS = [
    "-shared",
    "-s",
    "-static-libstdc++",
    "-static-libgcc",
    "-Wl,--exclude-libs,ALL",
    "-Wl,--as-needed",
    "-Wl,--gc-sections",
    "-Wl,-Bsymbolic",  # builds of one library with other defines may share a process
    "-Wl,--allow-shlib-undefined",
    "-Wl,--wrap=__cudaRegisterFunction",
]


def build_library(library: CudaLibrary, defines: dict[str, Any], folder: Path, cell: Cell, tools: Tools) -> Outcome:
    name, arch, toolchain = label(library.name, defines), cell.arch, cuda_toolchain(cell)
    absent = library.rules.why_absent(arch) or library.rules.why_unsupported(arch, defines)
    if library.min_cuda and toolchain.version < library.min_cuda:
        absent = absent or f"it needs CUDA {library.min_cuda} or later"
    if absent:
        return Outcome((Library(library.name, name, defines, left_out=absent),))

    target = arch.triton_target if library.arch_specific else f"sm_{arch.number}"
    workspace = _workspace(library, defines, folder, cell)
    try:
        objects = [
            compile_object(workspace, f"project/{source}", _flags(library, source, defines, cell, target), tools)
            for source in library.sources
        ]
        linked = _link(library, objects, workspace, target, tools)
    except CompileError as error:
        return Outcome(failure=f"{name} does not compile for {arch}:\n    {error}")

    used = {key: max(entry.facts[key] for entry in objects) for key in ("registers", "spills", "static_shared")}
    opcodes = {opcode for entry in objects for opcode in entry.facts["opcodes"]}
    floor, symbol = gates.cudart_floor(cell.cuda.major, linked.facts["undefined"])
    problem = why_too_large(arch, shared=used["static_shared"])
    problem = problem or gates.why_lacking(opcodes, library.rules.instructions(arch, defines))
    if floor > max(Version(cell.cuda.major, 0), library.min_cuda or Version(0, 0)):
        problem = (
            f"calls {symbol}, which came with cudart {floor}, and torch may pin an older one. "
            f'Avoid it, or set min-cuda = "{floor}" so that such users get a clear error'
        )
    for bug in bugs_of("ptxas", toolchain.ptxas_version, arch):
        if any(bug.lowering in entry.facts["exposed_to"] for entry in objects):
            problem = (
                f"has code that ptxas {toolchain.ptxas_release} may miscompile: {bug.effect}. That is fixed in ptxas "
                f'{bug.fixed_in}. Set min-cuda = "{bug.fixed_in.major}.0", or {BY_HAND[bug.lowering]}'
            )
    sonames = [soname for soname in linked.facts["needed"] if not soname.startswith(gates.SYSTEM_LIBRARIES)]
    nvidia = [soname for soname in sonames if cell.cuda.library_of(soname)]
    if len(sonames) - len(nvidia) > len(library.packaged_libraries):
        others = ", ".join(soname for soname in sonames if soname not in nvidia)
        problem = f"needs {others}, which no wheel would bring. List each under `libraries`"
    if problem:
        return Outcome(failure=f"{name} cannot ship in {cell}: it {problem}.")

    sha256 = digest(linked.data)
    row = Library(
        name=library.name,
        label=name,
        defines=defines,
        file=f"libraries/lib{library.name}-{sha256[:16]}.so",
        sha256=sha256,
        target=target,
        compiler=f"nvcc {toolchain.release}" + f", ptxas {toolchain.ptxas_release}" * bool(toolchain.later_ptxas),
        driver_floor=str(cell.driver_floor),
        ptx_driver_floor=str(ptx_driver_floor(newest_ptx(toolchain.version))),
        cudart_floor=str(floor),
        needed=tuple(nvidia),
        packaged=tuple((str(place.package), place.within) for place in library.packaged_libraries),
        tensor_cores=uses_tensor_cores(opcodes),
        **used,
    )
    heavy = row.spills > gates.HEAVY_SPILLS
    warnings = (f"{name} has a kernel that spills {row.spills} bytes per thread on {arch}, and may be slow.",) * heavy
    return Outcome((row,), {row.file: linked.data}, warnings)


def _workspace(library: CudaLibrary, defines: dict[str, Any], folder: Path, cell: Cell) -> Workspace:
    links = {"project": folder, **{f"include{index}": place.path for index, place in enumerate(library.include)}}
    macros = {"STRATA_ARCH": cell.arch.number * 10, "STRATA_SHARED_LIMIT": cell.arch.shared_limit, **defines}
    # A header keeps commas and quotes whole, where nvcc's -D would not.
    header = "".join(
        f"#define {key} {int(value) if isinstance(value, bool) else value}\n" for key, value in macros.items()
    )
    components = {cell.cuda.libraries[name]["component"] for name in library.nvidia_libraries}
    return Workspace(cuda_toolchain(cell), links | {"shipped": INCLUDE}, tuple(sorted(map(str, components))), header)


def _flags(library: CudaLibrary, source: str, defines: dict[str, Any], cell: Cell, target: str) -> list[str]:
    if not source.endswith(".cu"):
        return ["-O3", "-fPIC", *([] if source.endswith(".c") else [f"-std={library.std}"]), *library.host_flags]
    virtual = target.replace("sm_", "compute_")
    return [
        "-O3",
        f"-std={library.std}",
        f"-gencode=arch={virtual},code=[{target},{virtual}]",
        "-Xcompiler=-fPIC,-fno-gnu-unique",
        "--no-compress",  # the wheel compresses it, and older drivers cannot read newer compression
        "-Wno-deprecated-gpu-targets",
        *(flag for when, flags in library.flags if when.holds(cell.arch, defines) for flag in flags),
    ]


def _link(library: CudaLibrary, objects: list[Entry], workspace: Workspace, target: str, tools: Tools) -> Entry:
    toolchain = workspace.toolchain
    flags = [*_LINK_FLAGS, *([] if library.allow_undefined else ["-Wl,--no-undefined"])]
    names = [f"-l{name}" for name in library.nvidia_libraries] + [f"-l:libcudart.so.{toolchain.version.major}"]
    packaged = [place.path for place in library.packaged_libraries]

    def make() -> Entry:
        folders = workspace.nvidia_folders()
        with workspace.open() as work:
            for index, entry in enumerate(objects):
                (work / f"{index}.o").write_bytes(entry.data)
            (work / "preload.cpp").write_bytes(_PRELOAD.read_bytes())
            toolchain.host.write_specs(work / "builtin.specs")
            command = [
                str(toolchain.host.tool("g++")),
                "-specs=builtin.specs",
                "-O2",
                "-fPIC",
                *flags,
                "-o",
                "library.so",
            ]
            command += [f"-I{folders[0]}/include", "preload.cpp", *(f"{index}.o" for index in range(len(objects)))]
            command += [f"-L{folder}/{sub}" for folder in folders for sub in ("lib", "lib64", "lib/stubs")]
            command += [flag for path in packaged for flag in (f"-L{path.parent}", f"-l:{path.name}")] + names
            status, report = tools.children.run(command, cwd=work, env=toolchain.env)
            if status:
                raise CompileError(_explain_link(report))
            output = work / "library.so"
            has_kernels = any(entry.facts["registers"] for entry in objects)
            if has_kernels and (wrong := why_wrong_target(output, target, {"cubin", "ptx"})):
                raise CompileError(f"It {wrong}.")
            facts = {"needed": list(read_binary(output).needed), "undefined": sorted(undefined_symbols(output))}
            return Entry(facts, output.read_bytes())

    inputs = [
        digest(data) for data in (*(entry.data for entry in objects), *map(Path.read_bytes, [_PRELOAD, *packaged]))
    ]
    return tools.store.produce(key_of("library", workspace.identity, flags, names, inputs), make)


def _explain_link(report: str) -> str:
    missing = dict.fromkeys(line.partition("undefined reference to ")[2] for line in report.splitlines())
    if names := list(filter(None, missing)):
        return (
            f"Nothing defines {', '.join(names[:5])}. Add its source, list its library under `libraries`, "
            "or set allow-undefined = true if the loader supplies it."
        )
    return report.strip()[-600:]
