"""The variants that recordings ask for on one arch."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from strata_build.compilers.front_ends import Described, Descriptions, Wanted, wanted
from strata_build.errors import InputError
from strata_build.kinds.triton.requests import PlannedConfig, Request
from strata_build.project import Project
from strata_build.project.recordings import Recording
from strata_build.store import digest
from strata_kernels.format.entries import KernelEntry, label
from strata_kernels.format.recording import Launch
from strata_kernels.format.signature import Constants, Signature, arg_types, canonical, without_hints
from strata_kernels.runtime.kinds import TRITON
from strata_matrix import Arch

_LABELLED_CONSTANTS = 6
_OVERRIDABLE_OPTIONS = ("num_warps", "num_stages")


def launches_for(project: Project, recording: Recording, arch: Arch) -> list[Launch]:
    """Host code picks tiles and defines from the device, so another arch's launches are no substitute."""
    found = [launch for launch in recording.launches if arch.name in launch.archs]
    has_any = found or any(arch.name in call.archs for call in recording.compiled_sources)
    if project.recordings and not has_any and (recording.has_kernels or not (project.kernels or project.extensions)):
        file = project.recordings[0].name
        raise project.error(
            "cache.launches",
            f"nothing was recorded for {arch}.",
            command=f"strata-build record --arch {arch} --out {file} -- python WORKLOAD",
        )
    return found


def recorded_kernels(launches: list[Launch]) -> set[Wanted]:
    return {
        wanted(launch.function, launch.constants, config, signature, made=launch.made)
        for launch in launches
        for config, signature in launch.candidates()
    }


def plan_recorded(
    project: Project, arch: Arch, recorded: list[Launch], widened: list[Launch], descriptions: Descriptions
) -> Iterator[tuple[KernelEntry, list[Request]]]:
    by_function: defaultdict[str, list[Launch]] = defaultdict(list)
    for launch in (*recorded, *widened):
        by_function[launch.function].append(launch)
    added = set(map(id, widened))
    overrides: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for override in (each for each in project.overrides if arch in each.archs):
        if override.function not in by_function:
            close = difflib.get_close_matches(override.function, by_function, n=1)
            hint = f"Did you mean {close[0]}?" if close else "Name it as the recording does."
            raise project.error("override.function", f"{override.function} was not recorded for {arch}. {hint}")
        overrides[override.function] |= override.config
    for function, group in by_function.items():
        requests = [
            # A range may hold values that an old card has no room for, and no workload has asked for them.
            replace(each, optional=True) if id(launch) in added else each
            for launch in group
            for each in _requests(project, launch, descriptions, overrides[function])
        ]
        yield from _entries(function, requests)


def _entries(function: str, every: list[Request]) -> Iterator[tuple[KernelEntry, list[Request]]]:
    """Kernels that are generated, or made in a function, can have one name and different parameters."""
    by_form: defaultdict[str, list[Request]] = defaultdict(list)
    for request in every:
        kernel = request.candidates[0].kernel
        by_form[canonical([kernel.parameters, kernel.constexprs, kernel.annotated, kernel.defaults])].append(request)
    for form, requests in by_form.items():
        entry_name = f"{function}#{digest(form.encode())[:8]}" if len(by_form) > 1 else function
        described = requests[0].candidates[0].kernel
        configured = {name for request in requests for candidate in request.candidates for name in candidate.config}
        entry = KernelEntry(
            kind=TRITON.name,
            name=entry_name,
            function=function,
            parameters=described.parameters,
            constexprs=described.constexprs,
            selectors=[name for name in described.constexprs if name not in configured],
            untyped=[
                name for name in described.parameters if name not in (*described.constexprs, *described.annotated)
            ],
            defaults=described.defaults,
            left_out=None,
        )
        yield entry, [replace(request, kernel=entry_name) for request in requests]


def _overridden(project: Project, launch: Launch, values: Constants, wanted: dict[str, int]) -> dict[str, int]:
    """What changes in one config. A constant never grows, since the caller may have sized something by it."""
    changed = {}
    for name, value in wanted.items():
        if name in _OVERRIDABLE_OPTIONS and name not in launch.constants:
            changed[name] = value
        elif type(values.get(name)) is not int:
            known = ", ".join(name for name, value in values.items() if type(value) is int)
            raise project.error(
                "override.config", f"{launch.function} has no integer constant {name}. It has: {known}."
            )
        elif value < values[name] and name not in launch.free:
            raise project.error(
                "override.config",
                f"the grid of {launch.function} does not follow {name}, so a smaller one could leave work undone. "
                + (f"Change the launch at {launch.site}." if launch.site else "If it does follow, record again."),
            )
        elif value < values[name]:
            changed[name] = value
    return changed


def _requests(
    project: Project, launch: Launch, descriptions: Descriptions, override: dict[str, int]
) -> Iterator[Request]:
    candidates = []
    for config, signature in launch.candidates():
        described = descriptions[wanted(launch.function, launch.constants, config, signature, made=launch.made)]
        if isinstance(described, str):
            raise InputError(f"{launch.origin}: {described} If the kernel is gone, delete its lines or record afresh.")
        _check_parameters(launch, described, signature, {*launch.constants, *config})
        ordered = {name: signature[name] for name in described.parameters if name in signature}
        changed = _overridden(project, launch, launch.constants | config, override)
        candidates.append(PlannedConfig(config, ordered, described, override=changed))
    general = [replace(each, signature=_general(each.signature)) for each in candidates]
    has_general = general != candidates and not launch.torch  # Inductor asks for just the hints that it recorded
    for is_general, listed in [(False, candidates), *([(True, general)] if has_general else [])]:
        yield Request(
            kernel=launch.function,
            label=_label(launch) + (" (general)" if is_general else ""),
            signature=listed[0].signature,
            constants=launch.constants,
            candidates=tuple(listed),
            general=is_general,
            way_out='set unbuildable = "leave-out" under [cache]',
            key=launch.key,
            settings=launch.settings,
            site=launch.site,
            free=launch.free,
            grid=launch.grid,
            # Some kernels compile only with their hints, and the workload never asked for the general one.
            optional=is_general or project.leave_out_unbuildable,
        )


def _check_parameters(launch: Launch, described: Described, signature: Signature, constants: set[str]) -> None:
    values = {name for name in described.parameters if name not in described.constexprs}
    changed = values.symmetric_difference(signature) | (set(described.constexprs) - constants)
    if changed := changed | (set(launch.constants) - set(described.constexprs)):
        raise InputError(
            f"{launch.origin}: the parameters of {launch.function} have changed since this was recorded "
            f"({', '.join(sorted(changed))}). Record again with --replace."
        )


def _general(signature: Signature) -> Signature:
    return {name: without_hints(spec) for name, spec in signature.items()}


def _label(launch: Launch) -> str:
    pointers = (each.element for each in arg_types(launch.signature) if each.is_pointer)
    shown = dict(list(launch.constants.items())[:_LABELLED_CONSTANTS])
    types = "/".join(dict.fromkeys(pointers))
    return label(launch.function.partition(":")[2], ({"tensors": types} if types else {}) | shown)
