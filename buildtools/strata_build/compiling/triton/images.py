"""Takes one config of a variant from the front end to an image that has passed the gates."""

from dataclasses import dataclass, replace
from typing import Any

from strata_build.compiling import gates
from strata_build.compiling.ptx import opcodes, uses_tensor_cores
from strata_build.compiling.ptxas import cubin_key
from strata_build.compiling.tools import Tools
from strata_build.compiling.triton.jobs import TritonJob
from strata_build.compiling.triton.lowering import lowerings_for
from strata_build.compiling.triton.lowering.model import Lowering, UnknownFormError, apply
from strata_build.planning.front_ends import FrontEnds
from strata_build.planning.requests import Candidate, Request
from strata_build.store import digest
from strata_build.toolchains import cuda_toolchain
from strata_build.toolchains.tritons import Triton
from strata_kernels.audit.inspection import why_too_large
from strata_kernels.format.entries import APART, OPTIONS, Variant, options_in
from strata_matrix import Cell, Version, newest_ptx, ptx_driver_floor

_REGISTER_ALLOCATOR_SINCE, _TRITON_ASKS_FOR_IT_SINCE = Version(12, 9), Version(3, 7)
_PLAIN_CLUSTERS_SINCE = Version(3, 6)  # earlier releases give a cluster three dimensions


@dataclass(frozen=True)
class BuiltImage:
    variant: Variant
    files: dict[str, bytes]
    tritons: frozenset[Triton]
    wants_tensor_cores: bool
    passed_over: str | None = None  # why the lowerings that would have made it faster failed

    @property
    def is_lean(self) -> bool:
        return self.variant.spills <= gates.HEAVY_SPILLS


class RefusedError(Exception):
    """This config cannot be built. The reason completes a sentence that starts "it"."""

    def __init__(self, reason: str, *, by_compiler: bool = False, shared: int | None = None) -> None:
        self.reason, self.by_compiler = reason, by_compiler
        self.shared = shared  # set if it is too large


def build_image(request: Request, candidate: Candidate, cell: Cell, tools: Tools, front_ends: FrontEnds) -> BuiltImage:
    """Raises RefusedError, or CompileError for a failure that is the machine's."""
    arch, kernel = cell.arch, candidate.kernel
    settings = request.constants | candidate.config
    constants = {name: settings[name] for name in kernel.constexprs}
    # A kernel may take an option such as num_warps as a constexpr too.
    given = {name: value for name, value in settings.items() if name not in constants and name[0] != APART}
    given |= options_in(settings)
    if reason := gates.why_unlaunchable(arch, OPTIONS | given):
        raise RefusedError(reason)
    if given.get("num_ctas", 1) > 1 and kernel.triton.number < _PLAIN_CLUSTERS_SINCE:
        raise RefusedError(f"sets num_ctas, which the launcher has only for Triton {_PLAIN_CLUSTERS_SINCE} and later")
    front = front_ends.ir(arch, kernel, candidate.signature, constants, given, request.settings)
    if "error" in front:
        raise RefusedError(f"fails in {front['error']}")
    # With what the decorator and Triton's settings made of the options.
    config = candidate.config | {
        name: value for name, value in front["options"].items() if value != (OPTIONS | given)[name]
    }
    back_end = _BackEnd(request, replace(candidate, config=config), cell, tools, front)
    ptxas = cuda_toolchain(cell).ptxas_version
    lowerings = lowerings_for(arch, kernel.triton.number, ptxas, front["text"], is_gluon=front["is_gluon"])
    needed = [lowering for lowering in lowerings if not lowering.optional]
    try:
        return back_end.image(lowerings)
    except RefusedError as refused:
        if not refused.by_compiler or needed == lowerings:
            raise
        passed_over = refused.reason
    try:
        return replace(back_end.image(needed), passed_over=passed_over)
    except RefusedError as refused:
        if not refused.by_compiler:
            refused.reason += f" (it was kept off the tensor cores, because it {passed_over})"
        raise


@dataclass(frozen=True)
class _BackEnd:
    request: Request
    candidate: Candidate
    cell: Cell
    tools: Tools
    front: dict[str, Any]

    @property
    def ptx_version(self) -> Version:
        return min(self.cell.arch.ptx, newest_ptx(cuda_toolchain(self.cell).version))

    def image(self, lowerings: list[Lowering]) -> BuiltImage:
        request, candidate, cell, front = self.request, self.candidate, self.cell, self.front
        arch, kernel, ptx_version = cell.arch, candidate.kernel, self.ptx_version
        ptx, facts, tritons = self._ptx(lowerings)
        threads, shared, found = facts["num_warps"] * 32, facts["shared"], opcodes(ptx)
        if reason := why_too_large(arch, shared=shared, threads=threads, columns=facts["tmem_size"]):
            raise RefusedError(reason, shared=shared)
        if reason := gates.why_lacking(found, request.instructions) or gates.why_unpackable(
            front["signature"], facts, ptx
        ):
            raise RefusedError(reason)
        cubin, used = self._assemble(ptx, tritons[-1])
        if reason := why_too_large(
            arch, shared=shared + used["static_shared"], threads=threads, registers=used["registers"]
        ):
            raise RefusedError(reason, shared=shared)

        releases = " with the back end of ".join(each.version for each in tritons)
        cubin_hash, ptx_hash = digest(cubin), digest(ptx.encode())
        stem = f"images/{facts['name'][:80]}-"
        variant = Variant(
            kernel=request.kernel,
            label=request.label,
            signature=front["signature"],
            constants=request.constants,
            config=candidate.config,
            general=request.general,
            tuned_for=list(candidate.tuned_for),
            source=kernel.identity,
            entry=facts["name"],
            cubin=f"{stem}{cubin_hash[:16]}.cubin",
            sha256=cubin_hash,
            ptx=f"{stem}{ptx_hash[:16]}.ptx",
            ptx_sha256=ptx_hash,
            target=arch.triton_target,
            compiler=f"triton {releases}, ptxas {cuda_toolchain(cell).ptxas_release}",
            driver_floor=str(cell.driver_floor),
            ptx_driver_floor=str(ptx_driver_floor(ptx_version)),
            threads=threads,
            shared=shared,
            tensor_memory=facts["tmem_size"],
            tensor_cores=uses_tensor_cores(found),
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
        files = {variant.cubin: cubin, variant.ptx: ptx.encode()}
        return BuiltImage(variant, files, frozenset(tritons), facts["narrow_dot"] and "mma" in arch.features)

    def _ptx(self, lowerings: list[Lowering]) -> tuple[str, dict[str, Any], list[Triton]]:
        arch, front, version = self.cell.arch, self.front, self.ptx_version
        job = TritonJob(
            triton=self.candidate.kernel.triton,
            arch=arch.number,
            ptx_version=version.major * 10 + version.minor,
            ir=front["text"],
            is_gluon=front["is_gluon"],
            options=front["options"],
            settings=front["settings"],
            lowerings=tuple(lowering.name for lowering in lowerings if lowering.stage != "ptx"),
        )
        (code, facts), tritons = self._run(job), [job.triton]
        if facts["handed_over"]:
            tritons.append(Triton.locked(str(arch.matmul_triton), self.cell.platform))
            code, finished = self._run(replace(job, triton=tritons[-1], ir=code, lowerings=()))
            facts = finished | facts
        try:
            ptx, applied = apply((lowering for lowering in lowerings if lowering.stage == "ptx"), code)
        except UnknownFormError as error:
            raise RefusedError(str(error)) from None
        return ptx, facts | {"lowerings": [*facts["lowerings"], *applied]}, tritons

    def _run(self, job: TritonJob) -> tuple[str, dict[str, Any]]:
        entry = self.tools.store.produce(job.key, lambda: self.tools.triton.run(job))
        if "error" in entry.facts:
            raise RefusedError(f"fails in {entry.facts['error']}", by_compiler=True)
        if "unknown_form" in entry.facts:
            raise RefusedError(entry.facts["unknown_form"], by_compiler=True)
        return entry.data.decode(), entry.facts

    def _assemble(self, ptx: str, triton: Triton) -> tuple[bytes, dict[str, Any]]:
        toolchain = cuda_toolchain(self.cell)
        flags = [] if self.front["options"]["enable_fp_fusion"] else ["--fmad=false"]
        if triton.number >= _TRITON_ASKS_FOR_IT_SINCE and toolchain.version >= _REGISTER_ALLOCATOR_SINCE:
            flags.append("--regAllocOptLevel=2")  # as that Triton calls ptxas
        inputs = ptx.encode(), self.cell.arch.triton_target, flags, toolchain
        cubin = self.tools.store.produce(cubin_key(*inputs), lambda: self.tools.triton.assemble(*inputs))
        if "error" in cubin.facts:
            raise RefusedError(cubin.facts["error"], by_compiler=True)
        return cubin.data, cubin.facts
