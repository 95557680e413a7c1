"""The steps that a library and an extension share: compiling all their sources, and gating the result."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strata_build.compilers.advice import advice_for, errors_in
from strata_build.compilers.blocks import largest_block, why_below_bounds
from strata_build.compilers.faults import why_miscompiled
from strata_build.compilers.host_gates import SYSTEM_LIBRARIES, cudart_floor, why_too_new
from strata_build.compilers.linking import Linking, demangled
from strata_build.compilers.objects import SourceError, Workspace, compile_object
from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.tools import Tools
from strata_build.store import Entry, all_at_once, digest
from strata_kernels.format.entries import KernelBlock, Library
from strata_kernels.lowering import gates
from strata_kernels.lowering.gates import MAX_THREADS, why_too_large
from strata_kernels.lowering.ptx.reading import uses_tensor_cores
from strata_kernels.processes.children import CompileError
from strata_matrix import Cell, Version, newest_ptx, ptx_driver_floor

_RELOCATABLE = re.compile(r"--?(?:rdc|relocatable-device-code)[= ]true|-dc\b|--device-c\b")
_SHARED_RUNTIME = ("libstdc++.so.", "libgcc_s.so.", "libgomp.so.", "libc10", "libtorch")


class UnfitError(CompileError):
    """A source or a kernel does not suit this cell, and building again will not change that."""


@dataclass(frozen=True)
class Demands:
    """What the project asks of one library."""

    instructions: tuple[str, ...] = ()
    min_cuda: Version | None = None


def is_relocatable(flags: Sequence[str]) -> bool:
    return bool(_RELOCATABLE.search(" ".join(flags)))


def device_flags(target: str) -> list[str]:
    virtual = target.replace("sm_", "compute_")
    return [
        f"-gencode=arch={virtual},code=[{target},{virtual}]",
        "--no-compress",  # the wheel compresses it, and older drivers cannot read newer compression
        "-Wno-deprecated-gpu-targets",
    ]


@dataclass(frozen=True)
class Compilation:
    """Sources that are compiled together for one target."""

    workspace: Workspace
    flags: Callable[[str], list[str]]  # each source's, apart from the target's
    cell: Cell
    target: str
    tools: Tools
    for_target: Callable[[str], list[str]] = device_flags

    def objects(self, sources: Sequence[str]) -> list[Entry]:
        """Raises UnfitError for the first that is refused."""
        results = all_at_once([functools.partial(self._attempt, source, self.target) for source in sources])
        for source, result in zip(sources, results, strict=True):
            if isinstance(result, SourceError):
                errors = errors_in(str(result), self.workspace.links)
                raise UnfitError(errors + self.advice(source, errors))
        return [result for result in results if isinstance(result, Entry)]

    def advice(self, source: str, errors: str) -> str:
        """For a source that failed: which arch compiles it, if any does."""
        compiles_for = functools.cache(functools.partial(self._compiles_for, source))
        return advice_for(errors, self.cell, self.target, compiles_for) if source.endswith(".cu") else ""

    def _compiles_for(self, source: str, target: str) -> bool:
        made = self._attempt(source, target)
        if isinstance(made, SourceError):
            return False
        if (flags := made.facts.get("ptxas_flags")) is None:
            return True
        return "error" not in self.tools.triton.assemble(made.data, target, flags, self.workspace.toolchain).facts

    def _attempt(self, source: str, target: str) -> Entry | SourceError:
        own = self.for_target(target) if source.endswith(".cu") else []
        try:
            return compile_object(self.workspace, source, self.flags(source) + own, self.tools)
        except SourceError as error:
            return error


def shipped(
    row: Library, objects: list[Entry], linked: Entry, linking: Linking, demands: Demands, tools: Tools
) -> Outcome:
    """Fills in `row`. Raises UnfitError with what would fail at launch."""
    cell = linking.cell
    toolchain = linking.toolchain
    sha256 = digest(linked.data)
    used = {
        key: max(entry.facts[key] for entry in (*objects, linked)) for key in ("registers", "spills", "static_shared")
    }
    opcodes = {opcode for entry in objects for opcode in entry.facts["opcodes"]}
    row = row._replace(
        file=row.file or f"libraries/lib{row.name}-{sha256[:16]}.so",
        sha256=sha256,
        target=linking.target,
        compiler=f"nvcc {toolchain.release}" + (f", ptxas {toolchain.ptxas_release}" if toolchain.later_ptxas else ""),
        driver_floor=str(cell.driver_floor),
        ptx_driver_floor=str(ptx_driver_floor(newest_ptx(toolchain.version))),
        cudart_floor=str(cudart_floor(cell.cuda.major, linked.facts["undefined"])[0]),
        needed=tuple(filter(cell.cuda.library_of, linked.facts["needed"])),
        tensor_cores=uses_tensor_cores(opcodes),
        **used,
    )
    blocks = _blocks(row, objects, linked, linking, tools)
    problem = (
        _why_not_loadable(linked, linking, demands)
        or why_miscompiled({name for entry in objects for name in entry.facts["exposed_to"]}, linking.target, toolchain)
        or why_too_large(cell.arch, shared=row.static_shared)
        or why_below_bounds(blocks)
        or gates.why_lacking(opcodes, demands.instructions)
    )
    if problem:
        raise UnfitError(f"It {problem}.")
    warnings = []
    if row.spills > gates.HEAVY_SPILLS:
        warnings.append(
            f"{row.label} has a kernel that spills {row.spills} bytes per thread on {cell.arch}, and may be slow."
        )
    if limited := [block for block in blocks if not block.declared and block.largest < MAX_THREADS]:
        least = min(limited, key=lambda block: block.largest)
        warnings.append(
            f"{row.label} has {len(limited)} of {len(blocks)} kernels whose registers rule out a block of "
            f"{MAX_THREADS} threads on {cell.arch}. The tightest is {least.kernel[:200]}, with at most "
            f"{least.largest}. `strata-build report --variants` lists them. With __launch_bounds__, the build checks "
            "that a kernel's block fits."
        )
    return Outcome((row, *blocks), {row.file: linked.data}, tuple(warnings))


def _blocks(row: Library, objects: list[Entry], linked: Entry, linking: Linking, tools: Tools) -> list[KernelBlock]:
    # A kernel in two files may have two counts. The device link's, where there is one, includes what the kernel calls.
    found = {
        (kernel, max(entry.facts["kernels"].get(kernel, 0), linked.facts["kernels"].get(kernel, 0)), declared)
        for entry in objects
        for kernel, declared in entry.facts["bounds"].items()
    }
    names = demangled([kernel for kernel, _, _ in sorted(found)], linking.toolchain, tools)
    return [
        KernelBlock(row.file, name, registers, largest_block(registers), declared)
        for name, (_, registers, declared) in zip(names, sorted(found), strict=True)
    ]


def _why_not_loadable(linked: Entry, linking: Linking, demands: Demands) -> str | None:
    cuda = linking.cell.cuda
    provided = SYSTEM_LIBRARIES + _SHARED_RUNTIME if linking.shares_runtime else SYSTEM_LIBRARIES
    others = [name for name in linked.facts["needed"] if not name.startswith(provided) and not cuda.library_of(name)]
    if len(others) > len(linking.packaged):
        return f"needs {', '.join(others)}, which no wheel would bring. List each under `libraries`"
    floor, symbol = cudart_floor(cuda.major, linked.facts["undefined"])
    if floor > max(Version(cuda.major, 0), demands.min_cuda or Version(0, 0)):
        return (
            f"calls {symbol}, which came with cudart {floor}, and torch may pin an older one. "
            f'Avoid it, or set min-cuda = "{floor}" so that such users get a clear error'
        )
    return why_too_new(linked.facts["versions"])


def undefined(symbols: Sequence[str], linking: Linking, tools: Tools) -> str:
    names = demangled(symbols[:5], linking.toolchain, tools)
    return "Nothing defines " + ", ".join(f"`{name}'" for name in names) + "."
