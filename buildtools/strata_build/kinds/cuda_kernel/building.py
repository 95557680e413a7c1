"""Builds `[kernel.NAME]`: each instance of a `__global__` function becomes an image that the launcher starts.

nvcc reads the source once for each set of macros. Its PTX is then cut into one module for each instance.
"""

import functools
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from strata_build.compilers.blocks import declared_bounds, largest_block
from strata_build.compilers.faults import KNOWN_FAULTS, exposed_to, why_miscompiled, with_remedies
from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.ptxas import stored_cubin
from strata_build.compilers.shipping import Compilation, UnfitError, is_relocatable
from strata_build.compilers.tools import Tools
from strata_build.kinds.cuda_kernel.instances import Instance, read_answers, source_for
from strata_build.kinds.cuda_kernel.modules import only_entry, shared_state
from strata_build.kinds.cuda_library import workspace_of
from strata_build.kinds.protocol import BuildInputs, DeviceJob, Plan
from strata_build.project.declarations import DeviceKernel
from strata_build.project.fields import combinations
from strata_build.project.types import resolve_arg_type
from strata_build.store import Entry, all_at_once, digest, key_of
from strata_build.toolchains import CudaToolchain, cuda_toolchain
from strata_kernels.audit.text import counted
from strata_kernels.format.entries import KernelEntry, LeftOut, Variant, label
from strata_kernels.format.signature import Constants, canonical
from strata_kernels.lowering import gates
from strata_kernels.lowering.gates import why_too_large
from strata_kernels.lowering.interface import RefusedError
from strata_kernels.lowering.ptx.reading import opcodes, uses_tensor_cores
from strata_kernels.lowering.ptxas import safety_flags
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.kinds import CUDA_KERNEL
from strata_matrix import Arch, Cell, Version, ptx_driver_floor

_MOST_LAYERS = 64  # a block's third size


class _UnassembledError(UnfitError):
    """nvcc took the source, and ptxas refused its PTX."""


def plan(inputs: BuildInputs, arch: Arch) -> Plan:
    kernels = inputs.project.device_kernels
    jobs = [
        DeviceJob(kernel.name, functools.partial(_build, kernel, defines, inputs.project.folder, inputs.tools))
        for kernel in kernels
        for defines in combinations(kernel.code.defines)
    ]
    entries = tuple(_entry(kernel, arch) for kernel in kernels)
    return Plan(counted(len(kernels), "CUDA kernel") if kernels else "", Outcome(entries), jobs)


def _entry(kernel: DeviceKernel, arch: Arch) -> KernelEntry:
    choices = kernel.constants | kernel.code.defines
    lone = {name: values[0] for name, values in choices.items() if len(values) == 1}
    function = f"{kernel.code.sources[0]}:{kernel.function}"
    absent = kernel.code.rules.why_absent(arch)
    return KernelEntry(
        CUDA_KERNEL.name, kernel.name, function, [*kernel.signature, *choices], [*choices], [*choices], [], lone, absent
    )


def _build(kernel: DeviceKernel, defines: Constants, folder: Path, tools: Tools, cell: Cell) -> Outcome:
    """Every instance that has these macros."""
    code = kernel.code
    left_out = []
    by_flags: defaultdict[tuple[str, ...], list[Instance]] = defaultdict(list)
    for types in combinations(kernel.types):
        for constants in combinations(kernel.constants):
            facts = types | constants | defines
            signature = {name: resolve_arg_type(written, types) for name, written in kernel.signature.items()}
            instance = Instance(label(kernel.name, facts), types, constants, signature)
            if reason := code.why_left_out(cell.arch, cuda_toolchain(cell).version, facts):
                left_out.append(
                    LeftOut(CUDA_KERNEL.name, kernel.name, instance.label, dict(signature), constants | defines, reason)
                )
            else:
                by_flags[tuple(code.flags_for(cell.arch, facts))].append(instance)
    builder = _Builder(kernel, defines, folder, cell, tools)
    try:
        images = [image for flags, instances in by_flags.items() for image in builder.images(list(flags), instances)]
    except CompileError as error:
        return Outcome(failure=str(error))
    warnings = tuple(
        f"{variant.label} spills {variant.spills} bytes per thread on {cell.arch}, and may be slow."
        for variant, _ in images
        if variant.spills > gates.HEAVY_SPILLS
    )
    files = {name: data for _, held in images for name, data in held.items()}
    return Outcome((*left_out, *(variant for variant, _ in images)), files, warnings)


class _Builder:
    def __init__(self, kernel: DeviceKernel, defines: Constants, folder: Path, cell: Cell, tools: Tools) -> None:
        self._kernel = kernel
        self._defines = defines
        self._cell = cell
        self._tools = tools
        self._toolchain = cuda_toolchain(cell)
        self._workspace = workspace_of(kernel.code, defines, folder, cell, self._toolchain)
        self._target = cell.arch.triton_target if kernel.code.arch_specific else f"sm_{cell.arch.number}"

    def images(self, own_flags: list[str], instances: list[Instance]) -> list[tuple[Variant, dict[str, bytes]]]:
        kernel = self._kernel
        workspace = self._workspace
        name = f"inline/{self._kernel.name}.cu"
        workspace = replace(workspace, texts=workspace.texts | {name: source_for(kernel, instances)})
        flags = ["-O3", f"-std={kernel.code.std}", *own_flags, *(f"-I{link}" for link in workspace.include)]
        flags += ["-include", *workspace.forced]
        compilation = Compilation(workspace, lambda _: flags, self._cell, self._target, self._tools, _to_ptx)
        try:
            if is_relocatable(own_flags):
                raise UnfitError("A kernel is one whole source, with no device link. Remove -rdc, or use [cuda.NAME].")
            (module,) = compilation.objects([name])
        except CompileError as error:
            what = label(kernel.name, self._defines)
            problem = re.sub(r"inline/\S+\.cu\(\d+\)", f"[kernel.{kernel.name}]", str(error))
            raise CompileError(f"{what} does not compile for {self._cell.arch}:\n    {problem}") from None
        build = functools.partial(self._image, module.data, digest(module.data), module.facts["ptxas_flags"])
        try:
            return all_at_once([functools.partial(build, index, instance) for index, instance in enumerate(instances)])
        except _UnassembledError as error:
            raise UnfitError(f"{error}{compilation.advice(name, str(error))}") from None

    def _image(
        self, module: bytes, module_hash: str, flags: list[str], index: int, instance: Instance
    ) -> tuple[Variant, dict[str, bytes]]:
        cell = self._cell
        toolchain = self._toolchain
        kernel = self._kernel

        def refuse(problem: str | None) -> None:
            if problem:
                raise UnfitError(f"{instance.label} cannot ship in {cell}. It {problem}.")

        key = key_of("kernel-module", KNOWN_FAULTS, module_hash, index, toolchain.ptxas_release)
        cut = self._tools.store.produce(key, lambda: _cut(module.decode(), index, toolchain))
        if not cut.data:
            raise UnfitError(f"{instance.label}: {kernel.function} is no __global__ function with a body. Name one.")
        ptx = cut.data.decode()
        (entry, block, shared) = cut.facts["answers"]
        refuse(cut.facts["why_not_a_block"])
        if variable := cut.facts["shared_state"]:
            refuse(
                f"uses the variable {variable}, which has no initial value. No host code or other kernel could reach "
                "this image's copy of it. Pass it as an argument, or use [cuda.NAME]"
            )
        found = cut.facts["opcodes"]
        facts = instance.types | instance.constants | self._defines
        refuse(why_miscompiled(cut.facts["exposed_to"], self._target, toolchain))
        refuse(gates.why_lacking(found, kernel.code.rules.instructions(cell.arch, facts)))
        flags = flags + safety_flags(toolchain.ptxas_version, flags)
        try:
            cubin = stored_cubin(ptx, self._target, flags, toolchain, self._tools.store, self._tools.triton.assemble)
        except RefusedError as error:
            raise _UnassembledError(f"{instance.label} cannot ship in {cell}. It {error.reason}.") from None
        threads = math.prod(block)
        if excess := why_too_large(cell.arch, shared=shared + cubin.static_shared, threads=threads):
            refuse(f"{excess}. Lower `block` or `shared`, or list it under `unsupported`")
        if threads > (largest := largest_block(cubin.registers)):
            refuse(
                f"has blocks of {threads} threads, and with its {cubin.registers} registers the largest that can be "
                f"launched has {largest}. Lower `block`, or give the function __launch_bounds__({threads})"
            )
        cubin_hash, ptx_hash = digest(cubin.data), digest(ptx.encode())
        version = Version.parse(cut.facts["version"])
        variant = Variant(
            kind=CUDA_KERNEL.name,
            kernel=kernel.name,
            label=instance.label,
            signature=dict(instance.signature),
            constants=instance.constants | self._defines,
            config={"block": block},
            general=False,
            tuned_for=[],
            source=digest(canonical([kernel.function, instance.types]).encode()),
            entry=entry,
            cubin=f"images/{kernel.name[:80]}-{cubin_hash[:16]}.cubin",
            sha256=cubin_hash,
            ptx=f"images/{kernel.name[:80]}-{ptx_hash[:16]}.ptx",
            ptx_sha256=ptx_hash,
            target=self._target,
            compiler=f"nvcc {toolchain.release}, ptxas {toolchain.ptxas_release}",
            driver_floor=str(cell.driver_floor),
            ptx_driver_floor=str(ptx_driver_floor(version)),
            threads=threads,
            shared=shared,
            tensor_memory=0,
            tensor_cores=uses_tensor_cores(found),
            hidden_parameters=0,
            scratch=[0, 1],
            descriptors=[],
            static_shared=cubin.static_shared,
            registers=cubin.registers,
            spills=cubin.spills,
        )
        return variant, {variant.cubin: cubin.data, variant.ptx: ptx.encode()}


def _cut(module: str, index: int, toolchain: CudaToolchain) -> Entry:
    """An instance's own PTX, if it has any, and what the gates read from it. It is stored, since reading is slow."""
    entry, block, shared = read_answers(module, index)
    if (ptx := only_entry(module, entry)) is None:
        return Entry({})
    facts = {
        "answers": [entry, block, shared],
        "why_not_a_block": _why_not_a_block(block, shared, ptx, entry),
        "shared_state": shared_state(ptx),
        "opcodes": opcodes(ptx),
        "exposed_to": exposed_to(ptx),
        "version": re.findall(r"^\.version (\S+)", ptx, re.MULTILINE)[0],
    }
    return Entry(facts, with_remedies(ptx, toolchain).encode())


def _to_ptx(target: str) -> list[str]:
    return ["-cubin", f"-arch={target}", "-Wno-deprecated-gpu-targets"]


def _why_not_a_block(block: list[int], shared: int, ptx: str, entry: str) -> str | None:
    if min(block) < 1 or block[2] > _MOST_LAYERS or shared < 0:
        return (
            f"has block = {block} and shared = {shared}. A block's sizes must be positive, the third at most "
            f"{_MOST_LAYERS}, and `shared` must not be negative"
        )
    bound = declared_bounds(ptx)[entry]
    threads = math.prod(block)
    if bound and (threads > bound or (threads != bound and ".reqntid" in ptx)):
        return f"has blocks of {threads} threads, and the function declares {bound}. Change `block` or the function"
    if ".explicitcluster" in ptx and ".reqnctapercluster" not in ptx:
        return "needs a cluster's size at launch. Give that in __cluster_dims__"
    return None
