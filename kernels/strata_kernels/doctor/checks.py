"""The checks: each looks at one GPU and one part of the environment. None imports what it examines."""

import importlib.metadata
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from strata_kernels.audit.inspection import find_problems
from strata_kernels.audit.installed import importable_torch, read_installed
from strata_kernels.audit.packages import known_packages, package_named
from strata_kernels.audit.subjects import Subject
from strata_kernels.audit.verdicts import Status, describe_driver, why_driver_cannot_drive
from strata_kernels.doctor.advice import card_findings, torch_fix
from strata_kernels.doctor.findings import Finding, Fix, Level
from strata_kernels.doctor.machine import Machine
from strata_kernels.doctor.triton import check_triton, installed_triton
from strata_kernels.errors import MissError
from strata_kernels.format.entries import Library, Variant
from strata_kernels.runtime.discovery import SHIPPED, Installed, find_installed, find_packaged, installed_projects
from strata_kernels.runtime.driver import Device, cudart_name
from strata_kernels.runtime.extensions.builds import Host, Torch, choose_build
from strata_kernels.runtime.kinds import EXTENSION
from strata_kernels.runtime.selection import Selection, choose_cell
from strata_matrix import CUDAS, Version, arch_for, driver_branch


class Environment(NamedTuple):
    """What is installed, read once for all GPUs."""

    torch: Subject | None
    caches: tuple[Installed, ...]
    backends: dict[str, Subject | None]
    on_torch: tuple[Subject, ...] = ()  # the other packages that require torch
    triton: str | None = None  # its version

    @classmethod
    def read(cls) -> "Environment":
        # The users of another project's kernels need none of ours.
        found = [cache for cache in map(find_installed, installed_projects()) if cache.manifests or cache.unreadable]
        backends = [package.name for package in known_packages() if package.is_backend]
        return cls(
            read_installed("torch", with_optional=False),
            tuple(found or [find_installed(SHIPPED)]),
            {name: read_installed(name, with_optional=False) for name in backends},
            tuple(filter(None, (read_installed(name, with_optional=False) for name in _others_on_torch()))),
            installed_triton(),
        )

    def inventory(self) -> Iterator[tuple[str, str]]:
        yield "torch", _describe(self.torch)
        yield "triton", self.triton or "not installed"
        if cudarts := list(filter(None, (find_packaged(cudart_name(cuda.major)) for cuda in CUDAS))):
            yield "cudart", ", ".join(cudarts)
        for cache in self.caches:
            cells = [f"{manifest.cell} {manifest.version}" for manifest in cache.manifests]
            cells += [f"{cell} (unreadable)" for cell in cache.unreadable]
            yield cache.project, ", ".join(cells) or "no wheel of kernels is installed"
        yield from ((name, _describe(subject)) for name, subject in self.backends.items())


def _others_on_torch() -> list[str]:
    found = {
        each.name
        for each in importlib.metadata.distributions()
        # Not `requires`, which may raise for the empty folder that an uninstall can leave.
        if re.search(r"^Requires-Dist: *torch(?![\w.-])", each.read_text("METADATA") or "", re.MULTILINE)
    }
    return sorted(name for name in found if name and not package_named(name).is_backend)


def _describe(subject: Subject | None) -> str:
    if not subject:
        return "not installed"
    cuda = f", for CUDA {subject.torch_cuda}" if subject.package.name == "torch" and subject.torch_cuda else ""
    return (subject.version or "installed") + cuda


def examine(gpu: Device, machine: Machine, environment: Environment) -> list[Finding]:
    backends = [subject._replace(platform=machine.platform) for subject in environment.backends.values() if subject]
    return [
        *_check_driver(gpu, machine.driver),
        *card_findings(gpu.number, gpu.name if machine.is_local else None),
        _check_torch(environment.torch, gpu, machine),
        check_triton(environment.triton, gpu.number),
        *(_check_cache(cache, gpu, machine, environment) for cache in environment.caches),
        *(_torch_mismatch(subject) for subject in (*backends, *environment.on_torch) if subject.torch_mismatch),
        *(_check_backend(subject, gpu, machine) for subject in backends if _has_more_to_say(subject, gpu, machine)),
    ]


def _check_driver(gpu: Device, driver: Version | None) -> Iterator[Finding]:
    arch = arch_for(gpu.number)
    if not (arch and driver):
        return
    if reason := why_driver_cannot_drive(gpu.number, driver):
        yield Finding("problem", "driver", reason, Fix(f"Install {describe_driver(arch.first_cuda)}."))
    if arch.last_cuda:
        # The branch that came with the next major is the last to drive a card that this major dropped.
        last = Version(arch.last_cuda.major + 1, 0)
        text = f"branch {driver_branch(last)} is the last for {arch.family}"
        if driver > last:
            yield Finding("problem", "driver", text, Fix(f"Install a driver of branch {driver_branch(last)}."))
        elif driver == last:
            text += f". It shows CUDA {last}, but {arch} needs CUDA {last.major - 1} builds"
            yield Finding("note", "driver", text)


def _check_torch(torch: Subject | None, gpu: Device, machine: Machine) -> Finding:
    fix = torch_fix([each.number for each in machine.gpus], machine.driver, machine.platform)
    if not torch:
        return Finding("warning", "torch", "not installed; strata_kernels.ops needs it", fix)
    verdict = torch._replace(platform=machine.platform).judge(gpu.number, machine.driver)
    if verdict.status is Status.NO:
        return Finding("problem", "torch", str(verdict), fix)
    if verdict.status is Status.JIT:
        return Finding("warning", "torch", f"{verdict}, which makes first launches slow", fix)
    return Finding("ok" if verdict else "warning", "torch", str(verdict))


def _check_cache(cache: Installed, gpu: Device, machine: Machine, environment: Environment) -> Finding:
    torch = environment.torch
    # The program that loads the cache will have imported torch, and with it torch's cudart.
    cudart = torch.torch_cuda.major if torch and torch.torch_cuda else None
    driver = machine.driver or CUDAS[-1].version
    choice = choose_cell(
        cache, gpu, driver, cudart_major=cudart, as_arch=machine.replayed_arch, platform=machine.platform
    )
    passed = tuple(f"{cell}: {reason}" for cell, reason in choice.rejected.items())
    purpose = choice.advice or f"Install the {cache.project} wheel for sm{gpu.number}."
    fix = Fix(purpose, choice.command) if choice.remedy else None
    if not (selection := choice.selection):
        if cache.project == SHIPPED and not passed and environment.triton:
            return Finding(
                "note", cache.project, "the ops' wheel is not installed. Only strata_kernels.ops needs it", fix
            )
        return Finding("problem", cache.project, "no installed wheel serves this GPU", fix, passed)

    chosen = f"{selection.cell} {selection.manifest.version} is chosen"
    if damage := find_problems(selection.manifest.folder):
        first, *others = damage
        cause = f"{first.cause} (and {len(others)} more)" if others else first.cause
        fix = next((Fix(f"Reinstall {selection.cell}.", each.command) for each in damage if each.command), None)
        return Finding("problem" if fix else "warning", cache.project, f"{chosen}, but {cause}", fix, passed)
    if error := _why_no_build_fits(selection):
        fix = Fix("Make the extension and this environment agree.", error.command)
        return Finding("problem", cache.project, f"{chosen}, but {error.cause}", fix, passed)
    libraries = [library for library in selection.manifest.libraries() if not library.left_out]
    images: list[Variant | Library] = [*selection.manifest.variants(), *libraries]
    if recalled := [(image.label, reason) for image in images if (reason := selection.why_recalled(image))]:
        purpose = f"Build the wheels of {cache.project} again with this strata-kernels, or ask their maker to."
        text = f"{chosen}, but known faults touch {len(recalled)} of its images, which are no longer served"
        listed = [f"{label}: {reason}" for reason, label in {reason: label for label, reason in recalled}.items()]
        return Finding("problem", cache.project, text, Fix(purpose), (*listed, *passed))
    how = {"native": "", "fallback": " as a fallback", "replayed": " by STRATA_KERNELS_AS, and its PTX is replayed"}
    reasons = [f"{image.label}: {reason}" for image in images if (reason := selection.why_not(image))]
    blocked = [f"{len(reasons)} of its {len(images)} images cannot run, such as {reasons[0]}"] if reasons else []
    level: Level = "warning" if blocked or selection.level != "native" else "ok"
    return Finding(level, cache.project, chosen + how[selection.level], fix, (*blocked, *passed))


def _why_no_build_fits(selection: Selection) -> MissError | None:
    """What loading the first extension that does not fit this environment would raise."""
    if not selection.manifest.extensions:
        return None
    torch = importable_torch()
    tvm_ffi = next(iter(importlib.metadata.distributions(name="apache-tvm-ffi")), None)
    host = Host.of_process()._replace(
        torch=Torch(torch.version, torch.commit, torch.cuda) if torch else None,
        tvm_ffi=tvm_ffi.version if tvm_ffi else None,
    )
    builds = defaultdict(list)
    for build in selection.manifest.libraries():
        if build.kind == EXTENSION.name and not (build.left_out or selection.why_not(build)):
            builds[build.name, build.call].append(build)
    try:
        for listed in builds.values():
            choose_build(selection, listed, host)
    except MissError as error:
        return error
    return None


def _torch_mismatch(subject: Subject) -> Finding:
    name = subject.package.name or subject.name
    options = "--force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary :all:"
    purpose = f"Install the torch that {name} was built for, or a build of {name} for this torch, or compile one."
    # Any other package may be private, and an index may hold a stranger's of that name.
    fix = Fix(purpose, f"pip install {options} {subject.distribution}" if subject.package.name else None)
    return Finding("warning", name, f"torch mismatch: {subject.torch_mismatch}", fix)


def _has_more_to_say(subject: Subject, gpu: Device, machine: Machine) -> bool:
    """A package that cannot be imported gets no line that calls it ok."""
    return not subject.torch_mismatch or subject.judge_code(gpu.number, machine.driver).status is Status.NO


def _check_backend(subject: Subject, gpu: Device, machine: Machine) -> Finding:
    subject = subject._replace(torch_mismatch=None)
    name = subject.package.name
    verdict = subject.judge(gpu.number, machine.driver)
    if verdict.status is Status.NO:
        if subject.why_wrong_host(gpu.number):
            fix = Fix(f"Install a build of {name} for {machine.platform}.")
        elif subject.errors:
            pin = f"=={subject.version}" if subject.version else ""
            fix = Fix(f"Reinstall {name}.", f"pip install --force-reinstall --no-deps {subject.distribution}{pin}")
        elif subject.judge(gpu.number):
            fix = Fix(f"Upgrade the NVIDIA driver, or install a build of {name} for an older CUDA.")
        elif subject._replace(torch_cuda=None).judge(gpu.number, machine.driver):
            fix = Fix(f"{name} loads its library for torch's CUDA version. Its library for another serves this GPU.")
        elif any(subject.judge(other.number, machine.driver) for other in machine.gpus):
            fix = Fix(f"Keep {name} off sm{gpu.number}, with CUDA_VISIBLE_DEVICES or the engine's own setting.")
        else:
            purpose = f"If an engine picks {name} because it imports, remove it."
            fix = Fix(purpose, f"pip uninstall {subject.distribution}")
        return Finding("warning", name, str(verdict), fix)
    cudarts = {library.binary.cudart_major for library in subject.libraries if library.has_code}
    if (cuda := subject.torch_cuda) and cudarts and not cudarts & {None, cuda.major}:
        linked = " or ".join(sorted(map(str, cudarts)))
        detail = f"it links cudart {linked} and torch brings {cuda.major}, so it imports only where both are installed"
        fix = Fix(f"Install a build of {name} for CUDA {cuda.major}.")
        return Finding("warning", name, str(verdict), fix, (detail,))
    return Finding("ok" if verdict else "warning", name, str(verdict))
