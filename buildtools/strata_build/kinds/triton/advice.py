"""What to tell a kernel's author: why a variant is slow or cannot be built, and what would help."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from strata_build.compilers.outcomes import VariantWarning
from strata_build.kinds.triton.requests import Request
from strata_kernels.format.entries import show_values
from strata_kernels.lowering.driver import Compiled, Refused, compile_variant
from strata_kernels.lowering.images import BuiltImage
from strata_kernels.lowering.interface import Candidate, CompileRequest, Compilers, RefusedError
from strata_kernels.lowering.ir.module import Module
from strata_kernels.lowering.refusals import CompilersFor, line_at_fault, oldest_arch_for
from strata_kernels.lowering.table import can_lower_ir
from strata_matrix import Arch, Version

_SMALLEST_SIDE = 16
_MOST_HALVINGS = 8
_WAITS = re.compile(r"tt\.atomic|isVolatile = true|inline_asm.*(ld\.|atom\.)")


def warnings_on(image: BuiltImage, arch: Arch, triton: Version) -> tuple[VariantWarning, ...]:
    label = image.variant.label
    kernel = label.partition("[")[0].removesuffix(" (general)")
    return tuple(VariantWarning(kernel, label, arch.name, *texts) for texts in _findings(image, arch, triton))


def _findings(image: BuiltImage, arch: Arch, triton: Version) -> Iterator[tuple[str, str, int]]:
    variant = image.variant
    features = arch.features
    if not image.is_lean:
        yield "spills up to {} bytes per thread", "It may be slow. A smaller tile would help.", variant.spills
    is_slow = "mma" in features and not (variant.tensor_cores or variant.without)
    if is_slow and (cause := _why_multiply_adds(image, arch, triton)):
        yield "uses multiply-adds and no tensor cores", f"It {cause}.", 0
    if image.fit.stages:
        why = "to get past a failure in Triton" if image.fit.is_for_pipeliner else "to fit shared memory"
        yield f"is built with fewer stages {why}", f"It has num_stages={image.fit.stages}.", 0
    if image.fit.pieces > 1:
        yield "has its products staged in pieces to fit shared memory", "A smaller tile may be faster.", 0
    if not image.fit.coalesces:
        yield "has uncoalesced loads and stores, to fit shared memory", "A smaller tile would be faster.", 0
    if "scoped-atomics" not in features and _waits_in_a_loop(image.ir.text):
        yield (
            "could hang",
            "It waits in a loop for a value that another thread writes. Pascal's scheduler does not run a warp's "
            "threads independently, and a replay on a newer card cannot show such a hang. Test it on a real one.",
            0,
        )


def _why_multiply_adds(image: BuiltImage, arch: Arch, triton: Version) -> str | None:
    """None where the kernel or its project asked for them."""
    narrow = [kind for kind in image.products if kind not in ("f32", "f64")]
    if image.passed_over or not narrow:
        return image.passed_over
    if not can_lower_ir(triton, is_gluon=image.ir.is_gluon):
        return "is compiled by a Triton before 3.6, whose code is not lowered. Use a later one"
    if "ldmatrix" in arch.features:
        return None
    if narrow != ["i8"]:
        return "had to be staged in pieces, which the back end for Volta's tensor cores lacks. Use a smaller tile"
    return "multiplies i8, which Volta's tensor cores lack"


def _waits_in_a_loop(ir: str) -> bool:
    """A helper that the loop calls may do the reading."""
    if "scf.while" not in ir:
        return False
    module = Module(ir)
    bodies = {re.findall(r"@[^(]+", each.line)[0]: str(each) for each in module.walk() if each.name == "tt.func"}

    def waits(text: str) -> bool:
        return bool(_WAITS.search(text)) or any(waits(bodies[name]) for name in re.findall(r"tt\.call (@[^(]+)", text))

    return any(waits(str(each)) for each in module.walk() if each.name == "scf.while")


def explain_refusals(
    request: Request, tried: CompileRequest, refused: Refused, compilers: Compilers, compilers_for: CompilersFor
) -> tuple[str, str]:
    """The problem, which completes a sentence that starts "it", and the start of a sentence with the remedy."""
    arch = tried.cell.arch
    candidate, nearest = min(refused.reasons, key=lambda pair: pair[1].shared or 0)
    hints = "" if request.optional and request.general else _hints(tried, candidate, nearest, compilers_for)
    if nearest.shared is None:
        firsts = {error.reason: candidate.config for candidate, error in reversed(refused.reasons)}
        lines = [
            f"with ({show_values(config)}), it {reason}." if config else f"it {reason}."
            for reason, config in reversed(firsts.items())
        ]
        return f"cannot be built for {arch}: " + "\n    ".join(lines[:3]) + hints, "Change the kernel"
    config = show_values(candidate.config) or "the default"
    problem = f"does not fit {arch}: even when fitted, its smallest config ({config}) {nearest.reason}.{hints}"
    tile = {} if request.optional and request.general else _largest_tile(request, tried, candidate, compilers)
    if tile:
        problem += f" It fits with {show_values(tile)}."
    return problem, request.way_to_shrink(arch, tile)


def _hints(tried: CompileRequest, candidate: Candidate, refused: RefusedError, compilers_for: CompilersFor) -> str:
    """A wheel may repeat these, so they name the kernel's file without its folder."""
    line = os.path.basename(line_at_fault(candidate, refused))
    oldest = oldest_arch_for(tried, candidate, compilers_for)
    return (f" See {line}." if line else "") + (f" The oldest arch that it builds for is {oldest}." if oldest else "")


def _largest_tile(
    request: Request, tried: CompileRequest, candidate: Candidate, compilers: Compilers
) -> dict[str, int]:
    """Halves the largest side in turn. Sides that the project can change come first, since the others may be sizes."""
    values = request.constants | candidate.config | candidate.override
    sides = {
        name: value
        for name in candidate.constexprs
        if type(value := values[name]) is int and value > _SMALLEST_SIDE and value.bit_count() == 1
    }
    changeable = candidate.config if request.site is None else request.free
    chosen = {name: value for name, value in sides.items() if name in changeable}
    for names in (chosen, sides) if chosen != sides else (sides,):
        tile: dict[str, int] = {}
        for _ in range(_MOST_HALVINGS):
            name, side = max((names | tile).items(), key=lambda item: item[1], default=("", 0))
            if side <= _SMALLEST_SIDE:
                break
            tile[name] = side // 2
            smaller = replace(candidate, override=candidate.override | tile)
            if isinstance(compile_variant(replace(tried, candidates=(smaller,)), compilers), Compiled):
                return tile
    return {}
