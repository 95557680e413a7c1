"""Has the compiler driver build one variant, and says what came of it."""

import functools

from strata_build.compilers.outcomes import Outcome
from strata_build.compilers.triton_jobs import StoredCompilers
from strata_build.kinds.protocol import BuildInputs
from strata_build.kinds.triton.advice import explain_refusals, warnings_on
from strata_build.kinds.triton.requests import PlannedConfig, Request
from strata_kernels.format.entries import LeftOut, options_in, show_values
from strata_kernels.lowering.driver import Compiled, compile_variant
from strata_kernels.lowering.interface import Candidate, CompileRequest
from strata_kernels.processes.children import CompileError
from strata_kernels.runtime.kinds import TRITON
from strata_matrix import Arch, Cell, find_cell


def build_variant(request: Request, inputs: BuildInputs, cell: Cell) -> Outcome:
    if request.unsupported:
        return Outcome((_left_out(request, request.unsupported),))
    triton = request.candidates[0].kernel.triton
    compilers = StoredCompilers(triton, cell, inputs.tools.store, inputs.tools.triton)

    def compilers_for(arch: Arch) -> tuple[Cell, StoredCompilers] | None:
        other = find_cell(f"{arch}-cu{cell.cuda.major}")
        return other and (other, StoredCompilers(triton, other, inputs.tools.store, inputs.tools.triton))

    for_driver = _for_driver(request, inputs, cell)
    tried: list[Candidate] = []
    try:
        result = compile_variant(for_driver, compilers, tried.append)
        if isinstance(result, Compiled):
            return _built(result, compilers, cell)
        problem, remedy = explain_refusals(request, for_driver, result, compilers, compilers_for)
    except CompileError as error:
        # Passing over this config would make the wheel depend on how busy the machine was.
        config = f" with ({show_values(tried[-1].config)})" if tried[-1].config else ""
        return Outcome(failure=f"{request.label} did not compile for {cell.arch}{config}: {error}.")
    if not request.optional:
        return Outcome(failure=f"{request.label} {problem} {remedy}, or {request.way_out}.")
    reason = f"it {problem}" if request.general else f"it {problem} {remedy}."
    return Outcome((_left_out(request, reason),), warnings=(f"{request.label} is left out: {reason}",))


def _for_driver(request: Request, inputs: BuildInputs, cell: Cell) -> CompileRequest:
    def candidate(planned: PlannedConfig) -> Candidate:
        kernel = planned.kernel
        launch = cell.arch, kernel, planned.signature, request.settings
        values = request.constants | planned.config
        constexprs = {name: values[name] for name in kernel.constexprs}
        return Candidate(
            config=planned.config,
            front_end=functools.partial(inputs.front_ends.ir, *launch),
            constexprs=kernel.constexprs,
            identity=kernel.identity,
            unproved=kernel.unproved,
            tuned_for=planned.tuned_for,
            override=planned.override,
            without=planned.without,
            locate=functools.partial(inputs.front_ends.locate, *launch, constexprs, options_in(values)),
        )

    return CompileRequest(
        cell=cell,
        kernel=request.kernel,
        label=request.label,
        constants=request.constants,
        candidates=tuple(map(candidate, request.candidates)),
        general=request.general,
        all_configs=inputs.project.all_configs,
        instructions=request.instructions,
        exact_products=inputs.project.exact_products,
        grid=request.grid,
    )


def _built(compiled: Compiled, compilers: StoredCompilers, cell: Cell) -> Outcome:
    images = compiled.images
    older = [compilers.older] if compilers.older and any(image.handed_over for image in images) else []
    return Outcome(
        rows=tuple(image.variant for image in images),
        files={name: data for image in images for name, data in image.files.items()},
        variant_warnings=warnings_on(images[0], cell.arch, compilers.triton.number),
        tritons=frozenset([compilers.triton, *older]),
    )


def _left_out(request: Request, reason: str) -> LeftOut:
    return LeftOut(TRITON.name, request.kernel, request.label, request.signature, request.constants, reason)
