"""What would fail at launch. Each gate gives its reason, or None."""

import re
from collections.abc import Iterable

from strata_kernels.format.entries import OPTIONS
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.format.signature import Constants, Signature, leaves, parameter_layout
from strata_kernels.lowering.interface import BackEndOutput
from strata_kernels.lowering.ptx.reading import has_instruction, parameter_count
from strata_matrix import ARCHS, Arch

# Spill stores a thread, in bytes. Below this a larger tile still tends to win; kernels that spill kilobytes were
# measured at ten times slower and more.
HEAVY_SPILLS = 256
MAX_THREADS = 1024
REGISTERS_PER_BLOCK = 65536
_SEES_CLUSTER = re.compile(r"(?:inline_asm|extern_elementwise).*?([\w.:]*(?:cluster|ctaid|mapa)[\w.:]*)")


def why_too_large(arch: Arch, *, shared: int, threads: int = 0, registers: int = 0, columns: int = 0) -> str | None:
    """The first of an arch's limits that a launch would exceed."""
    if shared > arch.shared_limit:
        return why_too_much_shared(shared, arch.shared_limit)
    if columns > arch.tensor_memory_columns:
        return f"needs {columns} columns of tensor memory, and the limit is {arch.tensor_memory_columns}"
    if threads > MAX_THREADS:
        return f"needs {threads} threads a block, and the limit is {MAX_THREADS}"
    # Registers are handed out in eights.
    if -(-registers // 8) * 8 * threads > REGISTERS_PER_BLOCK:
        return f"needs {registers} registers for each of {threads} threads, and a block has {REGISTERS_PER_BLOCK}"
    return None


def why_too_much_shared(shared: int, limit: int) -> str:
    return f"needs {shared} bytes of shared memory, and the limit is {limit}"


def first_arch_with(feature: str) -> Arch:
    return next(arch for arch in ARCHS if feature in arch.features)


def why_unlaunchable(options: Constants) -> str | None:
    unknown = [name for name in options if name not in OPTIONS]
    return f"uses the option {unknown[0]}, which the launcher lacks" if unknown else None


def why_needs_clusters(arch: Arch, ir: KernelIr) -> str | None:
    """Triton spreads a program over a cluster by itself, so one block does as well, unless the kernel looks."""
    if ir.options.num_ctas == 1 or "clusters" in arch.features:
        return None
    looks = _SEES_CLUSTER.search(ir.text)
    if ir.is_gluon or looks:
        how = f"reads {looks[1]}" if looks else "lays its tensors out over them"
        return f"sets num_ctas for a cluster of blocks, which this arch lacks, and {how}"
    return None


def why_unpackable(signature: Signature, output: BackEndOutput, ptx: str) -> str | None:
    """Whether the launcher would pass exactly the parameters that the image takes."""
    if output.profile_scratch_size or any(encoding.get("is_im2col") for encoding in output.descriptors):
        return "needs profiling scratch or an im2col descriptor, which the launcher lacks"
    specs = leaves(list(signature.values()))
    codes = "".join(parameter_layout(spec, bool(output.descriptors), output.descriptor_flags) for spec in specs)
    passed = len(codes.replace("-", "")) + output.hidden_parameters
    taken = parameter_count(ptx)
    return None if passed == taken else f"takes {taken} parameters, and the launcher would pass {passed}"


def why_lacking(opcodes: Iterable[str], required: Iterable[str]) -> str | None:
    lacking = [instruction for instruction in required if not has_instruction(opcodes, instruction)]
    return f"has no `{lacking[0]}` instruction, which `requires` asks for" if lacking else None
