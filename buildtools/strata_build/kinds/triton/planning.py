"""The Triton variants that one arch's cells must hold."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from strata_build.compilers.front_ends import Wanted
from strata_build.compilers.outcomes import Outcome
from strata_build.kinds.protocol import BuildInputs, DeviceJob, Plan
from strata_build.kinds.triton.building import build_variant
from strata_build.kinds.triton.declared import declared_kernels, plan_declared
from strata_build.kinds.triton.recorded import launches_for, plan_recorded, recorded_kernels
from strata_build.kinds.triton.requests import Request
from strata_build.kinds.triton.widening import widen
from strata_build.project.model import MAX_VARIANTS
from strata_build.project.tuning import read_winners
from strata_kernels.audit.text import counted
from strata_kernels.format.entries import KernelEntry, tuning_id
from strata_kernels.format.signature import canonical
from strata_kernels.format.tuning import Winner
from strata_matrix import KNOWN_RELEASES, Arch, Version


def plan(inputs: BuildInputs, arch: Arch) -> Plan:
    project, recording, _, front_ends = inputs
    best = {winner.id: winner for winner in read_winners(project.tuning) if winner.arch == arch.name}
    recorded = launches_for(project, recording, arch)
    widened = widen(project, arch, recorded, {launch.function for launch in recording.launches})
    launches = recorded + widened.launches
    if 2 * len(launches) > MAX_VARIANTS:
        raise project.error(
            "cache.launches",
            f"{len(launches):,} launches on {arch} make up to {2 * len(launches):,} variants, and the limit is "
            f"{MAX_VARIANTS:,}. Look for a constexpr that follows the input's size.",
        )
    by_pin: dict[str | None, set[Wanted]] = {project.triton: recorded_kernels(launches)}
    for kernel in project.kernels:
        by_pin.setdefault(kernel.triton or project.triton, set()).update(declared_kernels(kernel, arch))
    described = {pin: front_ends.describe(arch, pin, kernels) for pin, kernels in by_pin.items()}
    planned = [
        plan_declared(project, kernel, arch, described[kernel.triton or project.triton]) for kernel in project.kernels
    ]
    for entry, listed in plan_recorded(project, arch, recorded, widened.launches, described[project.triton]):
        planned.append((_with_unread(entry, listed), listed))

    requests: dict[str, Request] = {}
    for request in (request for _, listed in planned for request in listed):
        request = _tuned_first(request, best)
        # Launches that differ only in an untuned key, or in hints that a general variant drops, are one request.
        configs = [[each.config, each.signature, each.tuned_for, each.kernel.made] for each in request.candidates]
        same = canonical([request.kernel, request.constants, request.signature, configs, request.settings])
        if same not in requests or (requests[same].optional and not request.optional):
            requests[same] = request
    used = {name for request in requests.values() for candidate in request.candidates for name in candidate.tuned_for}
    stale = sorted({winner.kernel for name, winner in best.items() if name not in used})
    warnings = [f"A config tuned for {name} on {arch} is no longer listed. Tune again." for name in stale]
    warnings += widened.warnings
    warnings += _old_triton_warnings(requests.values())
    count = sum(not request.unsupported for request in requests.values())
    return Plan(
        summary=counted(count, "Triton variant") if count else "",
        ready=Outcome(tuple(entry for entry, _ in planned), warnings=tuple(warnings)),
        device_jobs=[
            DeviceJob(each.label, functools.partial(build_variant, each, inputs)) for each in requests.values()
        ],
    )


def _with_unread(entry: KernelEntry, requests: list[Request]) -> KernelEntry:
    """For a recorded kernel. A declared one's constants may choose its config, and its caller may count on that."""
    unread = set(entry.selectors)
    for candidate in (candidate for request in requests for candidate in request.candidates):
        unread &= {*candidate.kernel.unread} - candidate.override.keys()  # an override sizes the grid
    return entry._replace(unread=tuple(sorted(unread)))


def _old_triton_warnings(requests: Iterable[Request]) -> list[str]:
    oldest = Version.parse(KNOWN_RELEASES["triton"]["supported_from"])
    unpinned = {each.kernel.triton for request in requests for each in request.candidates if not each.kernel.pin}
    return [
        f"This environment has Triton {triton.version}, and releases before {oldest} are not tested. The kernels are "
        "compiled by it, and mean what it says that they mean. Upgrade Triton, or set `triton` under [cache]."
        for triton in unpinned
        if triton.number < oldest
    ]


def _tuned_first(request: Request, best: dict[str, Winner]) -> Request:
    name = tuning_id(request.kernel, request.constants, request.signature, request.key) if best else ""
    if name not in best:
        return request
    config = canonical(best[name].config)
    tuned = [
        replace(each, tuned_for=(name,), without=best[name].without)
        for each in request.candidates
        if canonical(each.config) == config
    ]
    others = [each for each in request.candidates if canonical(each.config) != config]
    return replace(request, candidates=(*tuned, *others))
