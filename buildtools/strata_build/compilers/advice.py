"""Turns a compiler's output into its errors, with the project's own paths and the way out."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from strata_kernels.lowering.gates import first_arch_with
from strata_matrix import CELLS, Arch, Cell

# Intrinsics that an old arch lacks: the feature, and what strata/compat.cuh has in their place.
_FALLBACKS = {"__dp4a": ("dp4a", "strata::dp4a"), "__nanosleep": ("nanosleep", "strata::spin_pause")}


def errors_in(report: str, links: Mapping[str, Path]) -> str:
    lines = [line for line in report.splitlines() if re.search(r"error|fatal|[Kk]illed|signal", line)]
    lines = [line for line in lines if not re.match(r"\d+ (catastrophic )?errors? detected", line)]
    text = "\n    ".join(list(dict.fromkeys(lines))[:8] or report.splitlines()[-8:])
    if links:
        text = re.sub(
            rf"(?<![\w/])(?:\./|inline/\.\./)?({'|'.join(links)})/", lambda found: f"{links[found[1]]}/", text
        )
    return text


def advice_for(errors: str, cell: Cell, target: str, compiles_for: Callable[[str], bool]) -> str:
    """`compiles_for` tries the source that failed for another target."""
    for intrinsic, (feature, fallback) in _FALLBACKS.items():
        if intrinsic in errors:
            return (
                f"\n  {intrinsic} needs {first_arch_with(feature)} or later. Include <strata/compat.cuh> and call "
                f"{fallback}, which works on every arch, or set min-arch."
            )
    if 'overloaded function "atomicAdd"' in errors and "scoped-atomics" not in cell.arch.features:
        return (
            "\n  If that adds a __half, include <strata/compat.cuh>, which has it for Pascal. Otherwise set min-arch."
        )
    specific = cell.arch.triton_target
    if specific != target and compiles_for(specific):
        return f"\n  It compiles for {specific}, so set arch-specific = true, or pass nvcc a -gencode for {specific}."
    if not (other := _nearest_that_compiles(cell, compiles_for)):
        return ""
    also = ", with arch-specific = true" if not compiles_for(f"sm_{other.number}") else ""
    guard = "or guard that code with __CUDA_ARCH__."
    if other > cell.arch:
        return f'\n  It needs a newer arch: it compiles for {other}{also}. Set min-arch = "{other}", {guard}'
    return f"\n  It needs an older arch: it compiles for {other}{also}. Leave {cell.arch} out with only-arch, {guard}"


def _nearest_that_compiles(cell: Cell, compiles_for: Callable[[str], bool]) -> Arch | None:
    """Each try may take minutes, and a slip fails on every arch. So a few that differ most are tried first."""
    archs = [each.arch for each in CELLS if each.cuda == cell.cuda and each.arch != cell.arch]
    richest = {each.features: each for each in archs if not any(each.features < other.features for other in archs)}
    probes = dict.fromkeys([first_arch_with("bf16"), *richest.values(), archs[0]])
    working = next((each for each in probes if each != cell.arch and compiles_for(each.triton_target)), None)
    if not working:
        return None
    on_the_way = [each for each in archs if cell.arch < each <= working or working <= each < cell.arch]
    return next(each for each in sorted(on_the_way, reverse=working < cell.arch) if compiles_for(each.triton_target))
