"""Loads a variant's image on a device, and makes the launcher's plan for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from strata_kernels import _launcher
from strata_kernels.errors import HostTensorError, LaunchError, log_detail
from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import (
    INTEGERS,
    NOT_ON_GPU,
    Arguments,
    describe,
    descriptor_rank,
    device_of,
    leaves,
    parameter_layout,
)
from strata_kernels.runtime.kinds import kind_named
from strata_kernels.runtime.selection import Selection

if TYPE_CHECKING:
    from strata_kernels.runtime.launchers import Launcher

# Modules stay loaded for the life of the process: a captured graph may hold their functions.
_functions: dict[tuple[int, str, int], tuple[int, int]] = {}
_WRAPPING = "w"  # the launcher's code for an integer of any width
_SHARED_WITHOUT_OPT_IN = 48 * 1024  # static and dynamic together


def check_devices(kernel: str, values: Arguments) -> None:
    first: tuple[str, int] | None = None
    for name, value in values.items():
        for leaf in leaves(value):
            device = device_of(leaf)
            if device == NOT_ON_GPU:
                place = getattr(leaf, "device", "the host")
                kind = HostTensorError if describe(leaf)[1] else LaunchError  # Triton passes an address of 0 on
                raise kind(f"{kernel}: {name} has no memory on a GPU (it is on {place}). Move it to one.")
            if device >= 0 and first is None:
                first = name, device
            elif device >= 0 and first and first[1] != device:
                raise LaunchError(
                    f"{kernel}: {first[0]} is on GPU {first[1]} and {name} is on GPU {device}. Move them to one device."
                )


def load_function(selection: Selection, variant: Variant) -> tuple[int, int]:
    file, sha256 = selection.image_of(variant)
    opt_in = _opt_in(selection, variant)
    key = selection.device.ordinal, sha256, opt_in
    if key not in _functions:
        image = selection.manifest.read(file, sha256)
        log_detail(__name__, "Loading %s from %s on %s", variant.label, file, selection.device)
        ctas = selection.options_of(variant).num_ctas
        _functions[key] = _launcher.load_function(key[0], image, variant.entry, opt_in, ctas)
    return _functions[key]


def _opt_in(selection: Selection, variant: Variant) -> int:
    """The dynamic shared memory to ask the driver for, or 0 if its default is enough."""
    limit = min(selection.device.shared_limit, selection.cell.arch.shared_limit)  # in a replay, the older card's
    total = kind_named(variant.kind).most_shared(variant, limit)
    return total - variant.static_shared if total > _SHARED_WITHOUT_OPT_IN else 0


def make_plan(selection: Selection, variant: Variant) -> _launcher.LaunchPlan:
    encoded = bool(variant.descriptors)
    options = selection.options_of(variant)
    wraps = selection.manifest.wraps_integers
    slots = [
        (name, _WRAPPING if wraps and code in INTEGERS.values() and not descriptor_rank(leaf) else code)
        for name, spec in variant.signature.items()
        for leaf in leaves(spec)
        for code in parameter_layout(leaf, encoded, variant.descriptor_flags)
    ]
    scratch = [("the scratch buffer", "P")] if variant.scratch[0] else []  # the first of the hidden parameters
    block = kind_named(variant.kind).block(variant)
    return _launcher.LaunchPlan(
        variant.label,
        selection.device.ordinal,
        *load_function(selection, variant),
        threads=block[0],
        threads_y=block[1],
        threads_z=block[2],
        shared=variant.shared,
        ctas=options.num_ctas,
        layout="".join(code for _, code in slots + scratch).encode(),
        names=tuple(name for name, _ in slots + scratch),
        hidden=variant.hidden_parameters - len(scratch),
        config=variant.meta,
        dependent=options.launch_pdl,
        cooperative=options.launch_cooperative_grid,
    )


def make_launcher(selection: Selection, variant: Variant) -> Launcher:
    launcher: Launcher
    launcher = plan = make_plan(selection, variant)
    if variant.scratch[0] or any(map(descriptor_rank, leaves(list(variant.signature.values())))):
        from strata_kernels.runtime.descriptors import ExpandingLaunch

        launcher = ExpandingLaunch(selection, variant, plan)
    if variant.override:
        from strata_kernels.runtime.overrides import overridden

        launcher = overridden(launcher, variant, variant.override)
    return launcher
