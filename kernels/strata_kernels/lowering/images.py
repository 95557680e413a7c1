"""Takes one config of a variant from the front end to an image that has passed the gates."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from strata_kernels.format.entries import APART, OPTIONS, WITHOUT, AppliedLowering, TileOverride, Variant, options_in
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.lowering import gates
from strata_kernels.lowering.dots.scaled.choosing import SCALED_PRODUCTS
from strata_kernels.lowering.dots.volta import VOLTA_PRODUCTS
from strata_kernels.lowering.interface import (
    BackEndJob,
    BackEndOutput,
    Candidate,
    CompileRequest,
    Compilers,
    Cubin,
    LoweredPtx,
    RefusedError,
)
from strata_kernels.lowering.model import Lowering, Task
from strata_kernels.lowering.prefetch import PREFETCH
from strata_kernels.lowering.ptx.reading import uses_tensor_cores
from strata_kernels.lowering.ptxas import NEEDS_NEWER_PTX, NO_FUSION, SAFE_ALLOCATION, safety_flags
from strata_kernels.lowering.slow_paths import without_slow_paths
from strata_kernels.lowering.table import OPTIONAL, SWITCHES, Switch, lowerings_for, why_unremedied
from strata_matrix import Version, newest_ptx, ptx_driver_floor

LOOP_STAGES = re.compile(r"(?<=tt\.num_stages = )\d+")  # a loop's own count overrides the launch option
_PREFETCHING_STAGES = 2
_TRITON_ASKS_FOR_IT_SINCE = Version(3, 7)
_PLAIN_CLUSTERS_SINCE = Version(3, 6)  # earlier releases give a cluster three dimensions


@dataclass(frozen=True)
class Fit:
    """How a config is built, where that is not as it is written. Its caller sees none of this."""

    stages: int | None = None
    warps: int | None = None
    registers: int | None = None
    held: int = 0
    pieces: int = 1
    unrolled: int = 1024
    prefetch: bool = True
    coalesces: bool = True
    is_for_pipeliner: bool = False  # it has fewer stages because Triton fails with more, and not to save memory
    newest_ptx: bool = False


@dataclass(frozen=True)
class BuiltImage:
    variant: Variant
    files: dict[str, bytes]
    ir: KernelIr
    products: list[str]  # the types that it multiplies, as Triton's IR names them
    fit: Fit
    handed_over: bool  # the arch's older back end made it
    passed_over: str | None = None  # why the lowerings that would have made it faster failed
    stages: dict[str, str] = field(default_factory=dict)  # if the request keeps them

    @property
    def is_lean(self) -> bool:
        return self.variant.spills <= gates.HEAVY_SPILLS


class Prepared:
    """A config with its IR, which can be built in several ways. Making one, and each way, may raise RefusedError."""

    def __init__(self, request: CompileRequest, candidate: Candidate, compilers: Compilers) -> None:
        self.request = request
        self.candidate = candidate
        self._switch = SWITCHES[candidate.without] if candidate.without else Switch(())
        self.arch = request.cell.arch._replace(features=request.cell.arch.features - self._switch.features)
        self.triton = Version.parse(compilers.releases.triton)
        self._compilers = compilers
        self._ptxas = Version.parse(compilers.releases.ptxas)

        values = request.constants | candidate.config
        self._constexprs = {name: values[name] for name in candidate.constexprs}
        # A kernel may take an option such as num_warps as a constexpr too.
        others = {name: value for name, value in values.items() if name not in self._constexprs and name[0] != APART}
        self._options = others | options_in(values)
        if reason := gates.why_unlaunchable(self._options):
            raise RefusedError(reason)
        if self._options.get("num_ctas", 1) > 1 and self.triton < _PLAIN_CLUSTERS_SINCE:
            raise RefusedError(
                f"sets num_ctas, which the launcher has only for Triton {_PLAIN_CLUSTERS_SINCE} and later"
            )
        self._as_called = self.front_end({})  # a launch compares this one, whatever the override
        self.ir = self.front_end(candidate.override) if candidate.override else self._as_called

    def front_end(self, changes: dict[str, int]) -> KernelIr:
        """With some other constants or options."""
        constexprs = {name: changes.get(name, value) for name, value in self._constexprs.items()}
        options = self._options | {name: value for name, value in changes.items() if name in OPTIONS}
        ir = self.candidate.front_end(constexprs, options)
        if reason := why_unremedied(self.arch, self.triton, ir.text) or gates.why_needs_clusters(self.arch, ir):
            raise RefusedError(reason)
        return ir

    def build(self, fit: Fit) -> BuiltImage:
        """If a compiler fails, it tries again with fewer of the optional lowerings."""
        *attempts, last = dict.fromkeys(self._lowerings(fit, OPTIONAL[:count]) for count in range(len(OPTIONAL) + 1))
        passed_over = None
        for lowerings in (*attempts, last):
            try:
                return replace(self._image(lowerings, fit), passed_over=passed_over)
            except RefusedError as refused:
                if NEEDS_NEWER_PTX in refused.reason and not fit.newest_ptx:
                    return self.build(replace(fit, newest_ptx=True))
                if refused.by_compiler and lowerings != last:
                    passed_over = refused.reason
                    continue
                if passed_over and not refused.by_compiler:
                    refused.reason += f" (it was kept off the tensor cores, because it {passed_over})"
                raise
        raise AssertionError("the last attempt returns or raises")

    def _lowerings(self, fit: Fit, without: tuple[Lowering, ...]) -> tuple[Lowering, ...]:
        without += self._switch.lowerings
        if not fit.prefetch:
            without += (PREFETCH,)
        listed = lowerings_for(
            self.arch, self.triton, self._ptxas, self.ir.text, is_gluon=self.ir.is_gluon, without=without
        )
        if fit.pieces > 1 and VOLTA_PRODUCTS in listed:  # the older back end would get its products whole
            return tuple(each for each in listed if each not in (VOLTA_PRODUCTS, SCALED_PRODUCTS))
        return tuple(listed)

    def _image(self, lowerings: tuple[Lowering, ...], fit: Fit) -> BuiltImage:
        job = self._job(lowerings, fit)
        output = self._run_back_end(job)
        ptx = self._compilers.lower_ptx(output.code, [each.name for each in lowerings if each.stage == "ptx"], job.task)
        shared = output.shared
        threads = 32 * output.num_warps
        if reason := gates.why_too_large(self.arch, shared=shared, threads=threads, columns=output.tmem_size):
            raise RefusedError(reason, shared=shared)
        if reason := gates.why_lacking(ptx.opcodes, self.request.instructions):
            raise RefusedError(reason)
        if reason := gates.why_unpackable(self.ir.signature, output, ptx.text):
            raise RefusedError(reason, by_launcher=True)
        cubin = self._assemble(ptx.text, output)
        if cubin.spills > gates.HEAVY_SPILLS and (usual := without_slow_paths(ptx.text)):
            cubin = cubin._replace(spills=self._assemble(usual, output).spills)
        total = shared + cubin.static_shared
        if reason := gates.why_too_large(self.arch, shared=total, threads=threads, registers=cubin.registers):
            raise RefusedError(reason, shared=shared)
        variant = self._variant(output, ptx, cubin, fit)
        files = {variant.cubin: cubin.data, variant.ptx: ptx.text.encode()}
        return BuiltImage(variant, files, self.ir, output.products, fit, output.handed_over, stages=output.stages)

    def _job(self, lowerings: tuple[Lowering, ...], fit: Fit) -> BackEndJob:
        text = self.ir.text
        options = self.ir.options.on(self.arch.features)._replace(num_warps=fit.warps or self.ir.options.num_warps)
        options = options._replace(maxnreg=fit.registers or options.maxnreg)
        if "cp-async" not in self.arch.features:  # only prefetching reads the count, so more configs share a compile
            most = _PREFETCHING_STAGES if PREFETCH in lowerings else 1
            options = options._replace(num_stages=min(most, options.num_stages))
        if fewer := fit.stages:
            options = options._replace(num_stages=min(fewer, options.num_stages))
            text = LOOP_STAGES.sub(lambda found: str(min(fewer, int(found[0]))), text)
        task = Task(
            lowerings=tuple(lowering.name for lowering in lowerings if lowering.stage != "ptx"),
            arch=self.arch.number,
            features=sorted(self.arch.features),
            threads=32 * options.num_warps,
            stages=options.num_stages,
            pieces=fit.pieces,
            unrolled=fit.unrolled,
            exact=self.request.exact_products,
            ieee_by_default=self.ir.settings.get("TRITON_F32_DEFAULT") == "ieee",
            coalesces=fit.coalesces,
            held=fit.held,
        )
        version = self._ptx_version(fit)
        return BackEndJob(
            task,
            self.arch.shared_limit,
            10 * version.major + version.minor,
            text,
            self.ir.is_gluon,
            options,
            self.ir.settings,
            self.request.keeps_stages,
        )

    def _ptx_version(self, fit: Fit) -> Version:
        newest = newest_ptx(self._compilers.releases.cuda)
        return newest if fit.newest_ptx else min(self.arch.ptx, newest)

    def _run_back_end(self, job: BackEndJob) -> BackEndOutput:
        first = self._compilers.run_back_end(job, older=False)
        if not first.handed_over:
            return first
        rest = self._compilers.run_back_end(
            replace(job, ir=first.code, task=job.task._replace(lowerings=())), older=True
        )
        return replace(
            rest,
            lowerings=first.lowerings,
            products=first.products,
            descriptor_flags=first.descriptor_flags,
            handed_over=True,
            stages=first.stages | rest.stages,
        )

    def _assemble(self, ptx: str, output: BackEndOutput) -> Cubin:
        releases = self._compilers.releases
        triton = Version.parse(str(releases.older_triton)) if output.handed_over else self.triton
        flags = [] if self.ir.options.enable_fp_fusion else [NO_FUSION]
        if triton >= _TRITON_ASKS_FOR_IT_SINCE:
            flags.append(SAFE_ALLOCATION)  # as that Triton calls ptxas
        return self._compilers.assemble(ptx, self.arch.triton_target, flags + safety_flags(self._ptxas, flags))

    def _variant(self, output: BackEndOutput, ptx: LoweredPtx, cubin: Cubin, fit: Fit) -> Variant:
        request, candidate = self.request, self.candidate
        releases = self._compilers.releases
        older = f" with the back end of {releases.older_triton}" if output.handed_over else ""
        # What the decorator and Triton's settings made of the options is part of the config.
        given = OPTIONS | self._options
        resolved = {name: value for name, value in self._as_called.options._asdict().items() if value != given[name]}
        override = TileOverride(candidate.override, sorted(request.grid & candidate.override.keys()))
        cubin_hash = hashlib.sha256(cubin.data).hexdigest()
        ptx_hash = hashlib.sha256(ptx.text.encode()).hexdigest()
        return Variant(
            kind="triton",
            kernel=request.kernel,
            label=request.label,
            signature=self.ir.signature,
            constants=request.constants,
            config=candidate.config | resolved,
            general=request.general,
            tuned_for=list(candidate.tuned_for),
            source=candidate.identity,
            entry=output.name,
            cubin=f"images/{output.name[:80]}-{cubin_hash[:16]}.cubin",
            sha256=cubin_hash,
            ptx=f"images/{output.name[:80]}-{ptx_hash[:16]}.ptx",
            ptx_sha256=ptx_hash,
            target=self.arch.triton_target,
            compiler=f"triton {releases.triton}{older}, ptxas {releases.ptxas}",
            driver_floor=str(request.cell.driver_floor),
            ptx_driver_floor=str(ptx_driver_floor(self._ptx_version(fit))),
            threads=32 * output.num_warps,
            shared=output.shared,
            static_shared=cubin.static_shared,
            tensor_memory=output.tmem_size,
            registers=cubin.registers,
            spills=cubin.spills,
            tensor_cores=uses_tensor_cores(ptx.opcodes),
            hidden_parameters=output.hidden_parameters,
            scratch=[output.global_scratch_size, output.global_scratch_align],
            descriptors=output.descriptors,
            ir=self._as_called.hash,
            checked=candidate.unproved,
            environment=tuple(self.ir.settings.items()),
            lowerings=(*output.lowerings, *ptx.lowerings, *self._fittings(fit)),
            override=override if candidate.override else None,
            descriptor_flags=output.descriptor_flags,
        )

    def _fittings(self, fit: Fit) -> Iterator[AppliedLowering]:
        if without := self.candidate.without:
            yield AppliedLowering(
                WITHOUT + without, f"It is built without {without}, which some cards are faster for.", 0.0
            )
        if self.ir.options.num_ctas != self.ir.options.on(self.arch.features).num_ctas:
            effect = "One block does the work of a cluster. Sums may be taken in another order."
            yield AppliedLowering("one-block", effect, 0.0)
        if fit.stages:
            why = "since Triton fails with more" if fit.is_for_pipeliner else "to fit shared memory"
            effect = f"It is built with at most num_stages={fit.stages}, {why}. No result changes."
            yield AppliedLowering("fewer-stages", effect, 0.0)
        if not fit.coalesces:
            effect = "Its loads and stores are not coalesced, to fit shared memory. Sums may be taken in another order."
            yield AppliedLowering("uncoalesced", effect, 0.0)
        if fit.registers:
            effect = f"It is kept to {fit.registers} registers, so that two blocks share an SM. No result changes."
            yield AppliedLowering("fewer-registers", effect, 0.0)
        if fit.warps:
            effect = f"It is built with {fit.warps} warps and not {self.ir.options.num_warps}, to spill less."
            yield AppliedLowering("more-warps", f"{effect} Sums may be taken in another order.", 0.0)
