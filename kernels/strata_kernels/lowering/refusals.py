"""What a kernel's author needs beside the reason for a refusal: the line at fault, and an arch that would do."""

import re
from collections.abc import Callable
from dataclasses import replace

from strata_kernels.lowering.driver import Compiled, compile_variant
from strata_kernels.lowering.interface import Candidate, CompileRequest, Compilers, RefusedError
from strata_matrix import ARCHS, BUILD_PLATFORM, Arch, Cell

CompilersFor = Callable[[Arch], tuple[Cell, Compilers] | None]  # None where the caller has none for that arch

_NEEDS_SHARED_MEMORY = r"tt\.(dot|gather|reduce|scan|histogram|trans|reshape|descriptor_\w+)\b|local_alloc"
_DOTTED_NAME = re.compile(r"(?<![\w/.])[a-z_]\w*(?:\.[a-z][\w:]*)+|(?<=reads )\S+")  # of an instruction or an operation
_MADE_BY = {"atom": r"tt\.atomic", "red": r"tt\.atomic", "mma": r"tt\.dot", "cp": r"tt\.descriptor_"}


def line_at_fault(candidate: Candidate, refused: RefusedError) -> str:
    """As `file:line`, or empty if the kernel has no file."""
    if refused.shared is not None:
        return candidate.locate(_NEEDS_SHARED_MEMORY)
    names = _DOTTED_NAME.findall(refused.reason)
    patterns = [*map(re.escape, names), *filter(None, (_MADE_BY.get(name.partition(".")[0]) for name in names))]
    return candidate.locate("|".join(patterns))


def oldest_arch_for(request: CompileRequest, candidate: Candidate, compilers_for: CompilersFor) -> Arch | None:
    """Found by compiling, since a compiler's own word on that is often wrong."""
    failed = [request.cell.arch]
    for arch in (each for each in ARCHS if each > request.cell.arch and each.number in BUILD_PLATFORM.archs):
        if any(arch.features <= other.features and arch.shared_limit <= other.shared_limit for other in failed):
            continue
        if found := compilers_for(arch):
            alone = replace(request, cell=found[0], candidates=(candidate,), all_configs=False, has_rivals=False)
            if isinstance(compile_variant(alone, found[1]), Compiled):
                return arch
        failed.append(arch)
    return None
