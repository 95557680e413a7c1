"""Builds one variant: tries its configs in order, and chooses by the compiler's own figures."""

import logging
from dataclasses import dataclass

from strata_build.compiling import gates
from strata_build.compiling.ptx import uses_tensor_cores
from strata_build.compiling.ptxas import cubin_key
from strata_build.compiling.tools import Outcome, Tools
from strata_build.compiling.triton.jobs import TritonJob
from strata_build.execution.processes import CompileError
from strata_build.planning.front_ends import FrontEnds
from strata_build.planning.requests import Candidate, Request
from strata_build.store import digest
from strata_build.toolchains import cuda_toolchain
from strata_kernels.audit.inspection import why_too_large
from strata_kernels.format.entries import OPTIONS, LeftOut, Variant, show_values
from strata_matrix import Cell, Version, newest_ptx, ptx_driver_floor

_REGISTER_ALLOCATOR_SINCE, _TRITON_ASKS_FOR_IT_SINCE = Version(12, 9), Version(3, 7)
_PLAIN_CLUSTERS_SINCE = Version(3, 6)  # earlier releases give a cluster three dimensions
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Image:
    variant: Variant
    files: dict[str, bytes]
    wants_tensor_cores: bool

    @property
    def is_lean(self) -> bool:
        return self.variant.spills <= gates.HEAVY_SPILLS


@dataclass(frozen=True)
class _Refusal:
    candidate: Candidate
    reason: str
    too_large: bool = False
    shared: int = 0


def build_variant(request: Request, cell: Cell, tools: Tools, front_ends: FrontEnds) -> Outcome:
    if request.unsupported:
        return Outcome((_left_out(request, request.unsupported),))
    passed: list[_Image] = []
    refusals: list[_Refusal] = []
    for candidate in request.candidates:
        try:
            result = _attempt(request, candidate, cell, tools, front_ends)
        except CompileError as error:
            # Passing over this config would make the wheel depend on how busy the machine was.
            return Outcome(failure=f"{request.label} did not compile for {cell.arch}{_at(candidate)}: {error}.")
        if isinstance(result, _Refusal):
            _log.debug("%s on %s%s: it %s", request.label, cell, _at(candidate), result.reason)
            refusals.append(result)
            continue
        passed.append(result)
        if not request.all_configs and (result.is_lean or result.variant.tuned_for):
            return _finish(request, cell, [result])
    if passed:
        passed.sort(key=lambda image: 0 if image.is_lean else image.variant.spills)
        return _finish(request, cell, passed if request.all_configs else passed[:1])
    problem = _explain(refusals, cell)
    if request.optional:
        return Outcome((_left_out(request, f"it {problem}"),), warnings=(f"{request.label} is left out: it {problem}",))
    change = "Add a smaller config" if refusals[-1].too_large else "Change the kernel"
    return Outcome(failure=f"{request.label} {problem} {change}, or {request.way_out}.")


def _attempt(
    request: Request, candidate: Candidate, cell: Cell, tools: Tools, front_ends: FrontEnds
) -> _Image | _Refusal:
    arch, toolchain, kernel = cell.arch, cuda_toolchain(cell), candidate.kernel
    settings = request.constants | candidate.config
    constants = {name: settings[name] for name in kernel.constexprs}
    # A kernel may take an option such as num_warps as a constexpr too.
    given = {name: value for name, value in settings.items() if name in OPTIONS or name not in constants}
    if reason := gates.why_unlaunchable(arch, OPTIONS | given):
        return _Refusal(candidate, reason)
    if given.get("num_ctas", 1) > 1 and kernel.triton.number < _PLAIN_CLUSTERS_SINCE:
        return _Refusal(
            candidate, f"sets num_ctas, which the launcher has only for Triton {_PLAIN_CLUSTERS_SINCE} and later"
        )
    front = front_ends.ir(arch, kernel, candidate.signature, constants, given, request.settings)
    if "error" in front:
        return _Refusal(candidate, f"fails in {front['error']}")
    options, ptx_version = front["options"], min(arch.ptx, newest_ptx(toolchain.version))
    job = TritonJob(
        triton=kernel.triton,
        arch=arch.number,
        ptx_version=ptx_version.major * 10 + ptx_version.minor,
        ir=front["text"],
        is_gluon=front["is_gluon"],
        options=options,
        settings=front["settings"],
    )
    ptx = tools.store.produce(job.key, lambda: tools.triton.run(job))
    facts = ptx.facts
    if "error" in facts:
        return _Refusal(candidate, f"fails in {facts['error']}")
    threads, shared = facts["num_warps"] * 32, facts["shared"]
    if reason := why_too_large(arch, shared=shared, threads=threads, columns=facts["tmem_size"]):
        return _Refusal(candidate, reason, too_large=True, shared=shared)
    lacking = gates.why_lacking(facts["opcodes"], request.instructions)
    if reason := lacking or gates.why_unpackable(front["signature"], facts, ptx.data.decode()):
        return _Refusal(candidate, reason)

    flags = [] if options["enable_fp_fusion"] else ["--fmad=false"]
    if kernel.triton.number >= _TRITON_ASKS_FOR_IT_SINCE and toolchain.version >= _REGISTER_ALLOCATOR_SINCE:
        flags.append("--regAllocOptLevel=2")  # as that Triton calls ptxas
    inputs = ptx.data, arch.triton_target, flags, toolchain
    cubin = tools.store.produce(cubin_key(*inputs), lambda: tools.triton.assemble(*inputs))
    if "error" in cubin.facts:
        return _Refusal(candidate, cubin.facts["error"])
    used = cubin.facts
    if reason := why_too_large(
        arch, shared=shared + used["static_shared"], threads=threads, registers=used["registers"]
    ):
        return _Refusal(candidate, reason, too_large=True, shared=shared)

    cubin_hash, ptx_hash = digest(cubin.data), digest(ptx.data)
    stem = f"images/{facts['name'][:80]}-"
    variant = Variant(
        kernel=request.kernel,
        label=request.label,
        signature=front["signature"],
        constants=request.constants,
        # With what the decorator and Triton's settings made of the options.
        config=candidate.config | {name: value for name, value in options.items() if value != (OPTIONS | given)[name]},
        general=request.general,
        tuned_for=list(candidate.tuned_for),
        source=kernel.identity,
        entry=facts["name"],
        cubin=f"{stem}{cubin_hash[:16]}.cubin",
        sha256=cubin_hash,
        ptx=f"{stem}{ptx_hash[:16]}.ptx",
        ptx_sha256=ptx_hash,
        target=arch.triton_target,
        compiler=f"triton {facts['triton']}, ptxas {toolchain.release}",
        driver_floor=str(cell.driver_floor),
        ptx_driver_floor=str(ptx_driver_floor(ptx_version)),
        threads=threads,
        shared=shared,
        tensor_memory=facts["tmem_size"],
        tensor_cores=uses_tensor_cores(facts["opcodes"]),
        hidden_parameters=facts["hidden_parameters"],
        scratch=[facts["global_scratch_size"], facts["global_scratch_align"]],
        descriptors=facts["descriptors"],
        ir=front["hash"],
        checked=kernel.unproved,
        environment=tuple(front["settings"].items()),
        lowerings=tuple(facts["lowerings"]),
        descriptor_flags=facts["descriptor_flags"],
        **used,
    )
    files = {variant.cubin: cubin.data, variant.ptx: ptx.data}
    return _Image(variant, files, facts["narrow_dot"] and "mma" in arch.features)


def _finish(request: Request, cell: Cell, images: list[_Image]) -> Outcome:
    best, warnings = images[0].variant, []
    if not images[0].is_lean:
        warnings.append(
            f"{best.label} spills {best.spills} bytes per thread on {cell.arch} ({show_values(best.config)}), and "
            "may be slow. Add a smaller config, or more warps."
        )
    if images[0].wants_tensor_cores and not best.tensor_cores:
        warnings.append(f"{best.label} uses no tensor cores on {cell.arch}, as built by {best.compiler}.")
    files = {name: data for image in images for name, data in image.files.items()}
    return Outcome(tuple(image.variant for image in images), files, tuple(warnings))


def _explain(refusals: list[_Refusal], cell: Cell) -> str:
    if all(refusal.too_large for refusal in refusals):
        smallest = min(refusals, key=lambda refusal: refusal.shared)
        config = show_values(smallest.candidate.config) or "the default"
        return f"does not fit {cell.arch}: its smallest config ({config}) {smallest.reason}."
    reasons = {refusal.reason: refusal for refusal in reversed(refusals)}
    lines = [f"{_at(refusal.candidate)}, it {reason}.".lstrip(", ") for reason, refusal in reversed(reasons.items())]
    return f"cannot be built for {cell.arch}: " + "\n    ".join(lines[:3])


def _at(candidate: Candidate) -> str:
    return f" with ({show_values(candidate.config)})" if candidate.config else ""


def _left_out(request: Request, reason: str) -> LeftOut:
    return LeftOut(request.kernel, request.label, request.signature, request.constants, reason)
