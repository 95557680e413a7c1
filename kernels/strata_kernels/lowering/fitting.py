"""Other ways to build a config that is too large for a card, or spills. None changes the caller's constants or grid."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.lowering import gates
from strata_kernels.lowering.dots.held_operands import HELD_OPERANDS
from strata_kernels.lowering.images import LOOP_STAGES, BuiltImage, Fit, Prepared
from strata_kernels.lowering.interface import RefusedError
from strata_kernels.lowering.ir.module import TENSOR, shape_of
from strata_kernels.lowering.prefetch import PREFETCH
from strata_kernels.lowering.table import can_lower_ir
from strata_matrix import Arch

_HELD = (1, 2)
_FEW_MORE_REGISTERS = 1.15
_FEW_MORE_SPILLS = 32  # bytes
_PIECES = (2, 4, 8, 16)
_MOST_WARPS = 32
_HEAVIEST = 320
_FINELY_UNROLLED = 128
BEYOND_HELP = 4 * gates.HEAVY_SPILLS  # bytes. A slightly smaller tile would spill too
# Kernels are written for these newer cards, so a moderate spill there is their author's choice.
_SPILLS_LEFT_ALONE_FROM_AMPERE = 8 * gates.HEAVY_SPILLS
_OWN_THREAD = re.compile(r"inline_asm.*(%n?tid|%laneid|%warpid|shfl\.|bar\.|barrier\.)")


def as_written(prepared: Prepared, fit: Fit = Fit()) -> BuiltImage:  # noqa: B008
    """Prefetching is our own doing, so it goes if that could end the spills."""
    image = prepared.build(fit)
    if image.variant.spills >= BEYOND_HELP:
        return image
    return with_a_second_block(prepared, _without_prefetch(prepared, image))


def past_the_pipeliner(prepared: Prepared) -> BuiltImage:
    """As it is written, unless Triton fails on that and fewer stages cure it."""
    try:
        return as_written(prepared)
    except RefusedError as refused:
        for stages in _fewer_stages(prepared) if refused.by_compiler and "scf.for" in prepared.ir.text else ():
            with contextlib.suppress(RefusedError):
                return as_written(prepared, Fit(stages=stages, is_for_pipeliner=True))
        raise


def _without_prefetch(prepared: Prepared, image: BuiltImage) -> BuiltImage:
    if not image.is_lean and any(each.name == PREFETCH.name for each in image.variant.lowerings):
        with contextlib.suppress(RefusedError):
            plain = prepared.build(replace(image.fit, prefetch=False))
            return min(image, plain, key=lambda each: each.variant.spills)
    return image


class Tried(NamedTuple):
    """A config that was built."""

    weight: float
    spills: int


def is_hopeless(arch: Arch, weight: float, tried: Iterable[Tried]) -> bool:
    """Whether a config would spill heavily on an old card, judged by its weight and by the configs built so far.

    Those that spill are also the slowest to compile.
    """
    limits = [
        other.weight * (0.6 if other.spills >= BEYOND_HELP else 0.99)
        for other in tried
        if other.spills > gates.HEAVY_SPILLS
    ]
    return is_old(arch) and weight > min([_HEAVIEST, *limits])


def weight_of(ir: KernelIr, *, general: bool = False) -> float:
    """How many elements of its largest product's tiles fall to one thread."""
    # A general variant loads its operands one element at a time, each through an address of its own.
    cost = 6 if general else 1
    sizes = [0]
    for line in re.findall(r"= tt\.dot .*", ir.text):
        left, right, total = (math.prod(shape_of(kind)) for kind in re.findall(TENSOR, line))
        sizes.append(cost * (left + right) + total)
    return float(max(sizes) / (32 * ir.options.num_warps))


def into_shared_memory(prepared: Prepared, refused: RefusedError) -> BuiltImage:
    """Raises the refusal of the smallest attempt."""
    for fit in _smaller(prepared):
        try:
            return as_written(prepared, fit)
        except RefusedError as again:
            if again.shared is not None and again.shared < (refused.shared or 0):
                refused = again
    raise refused


def with_fewer_spills(prepared: Prepared, image: BuiltImage) -> BuiltImage:
    heavy = gates.HEAVY_SPILLS if is_old(prepared.arch) else _SPILLS_LEFT_ALONE_FROM_AMPERE
    image = _without_prefetch(prepared, image)
    # Finer pieces cost more than a moderate spill does.
    if image.variant.spills >= BEYOND_HELP and is_old(prepared.arch) and image.products:
        with contextlib.suppress(RefusedError):
            finer = prepared.build(replace(image.fit, unrolled=_FINELY_UNROLLED))
            image = min(image, finer, key=lambda each: each.variant.spills)
    with contextlib.suppress(RefusedError):
        while image.variant.spills > heavy and _may_have(prepared, warps := 2 * image.variant.threads // 32):
            wider = _without_prefetch(prepared, prepared.build(replace(image.fit, warps=warps, prefetch=True)))
            if 2 * wider.variant.spills >= image.variant.spills:  # twice as many threads spill it
                break
            image = wider
    return image


def with_a_second_block(prepared: Prepared, image: BuiltImage) -> BuiltImage:
    """Where a few registers keep a second block off the SM. It would multiply while the first waits at a barrier."""
    variant = image.variant
    most = gates.REGISTERS_PER_BLOCK // (2 * variant.threads)
    has_room = 2 * (variant.shared + variant.static_shared) <= prepared.arch.shared_limit
    is_near = most < variant.registers <= most * _FEW_MORE_REGISTERS and not prepared.ir.options.maxnreg
    if is_near and has_room and any(each.name == PREFETCH.name for each in variant.lowerings):
        with contextlib.suppress(RefusedError):
            capped = prepared.build(replace(image.fit, registers=most))
            return capped if capped.variant.spills <= variant.spills + _FEW_MORE_SPILLS else image
    return image


def is_old(arch: Arch) -> bool:
    return "cp-async" not in arch.features


def _fewer_stages(prepared: Prepared) -> range:
    """Older cards hold no stages in shared memory."""
    most = max([prepared.ir.options.num_stages, *map(int, LOOP_STAGES.findall(prepared.ir.text))])
    return range(0 if is_old(prepared.arch) else most - 1, 0, -1)


def _smaller(prepared: Prepared) -> Iterator[Fit]:
    ir = prepared.ir
    fit = Fit()
    for stages in _fewer_stages(prepared):
        yield (fit := Fit(stages=stages))
    if not can_lower_ir(prepared.triton, is_gluon=ir.is_gluon):
        return
    if HELD_OPERANDS.serves(prepared.arch.features) and "tt.dot" in ir.text and "scf.for" in ir.text:
        yield from (replace(fit, held=count) for count in _HELD)
    in_pieces = [replace(fit, pieces=pieces) for pieces in _PIECES if "tt.dot" in ir.text]
    yield from in_pieces
    # A tile that is stored transposed passes through shared memory whole.
    yield from (replace(each, coalesces=False) for each in (fit, *in_pieces))


def _may_have(prepared: Prepared, warps: int) -> bool:
    """Whether the kernel surely means the same with this many. One of a single warp may count on needing no barrier."""
    ir = prepared.ir
    options = prepared.ir.options
    if warps > _MOST_WARPS or options.num_warps == 1 or options.maxnreg or options.launch_cooperative_grid:
        return False
    if ir.is_gluon or _OWN_THREAD.search(ir.text):
        return False
    return prepared.front_end(prepared.candidate.override | {"num_warps": warps}).hash == ir.hash
