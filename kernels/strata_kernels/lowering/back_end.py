"""Turns the front end's IR into PTX, with one Triton's back end. It needs neither the project nor torch."""

import importlib
import os
import re
import types
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.driver import driver

from strata_kernels.lowering.interface import BackEndJob, BackEndOutput, RefusedError
from strata_kernels.lowering.model import Stage, UnknownFormError
from strata_kernels.lowering.pipeline import Pipeline

_FIRST_WITH_PADDING = (3, 5)
_FIRST_WITH_ROUNDING = (3, 7)
RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


def stages_of(backend: Any, options: Any, *, is_gluon: bool) -> dict[str, Any]:
    """Triton's own, without ptxas."""
    stages: dict[str, Any] = {}
    language = getattr(importlib.import_module("triton.backends.compiler"), "Language", None)
    backend.add_stages(stages, options, *([language.GLUON if is_gluon else language.TRITON] if language else []))
    return {name: stage for name, stage in stages.items() if name != "cubin"}


def compile_job(job: BackEndJob) -> BackEndOutput:
    """Raises RefusedError, or Triton's own errors. It sets this process's Triton up for the job, and leaves it so."""
    try:
        return _compile(job)
    except UnknownFormError as error:
        raise RefusedError(str(error), by_compiler=True) from None


def _compile(job: BackEndJob) -> BackEndOutput:
    target = GPUTarget("cuda", job.task.arch, 32)
    driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    os.environ.update(job.settings, TRITON_DISABLE_LINE_INFO="1")
    backend = make_backend(target)
    options = backend.parse_options(job.options._asdict() | {"ptx_version": job.ptx_version})
    pipeline = Pipeline(backend, job.task)
    stages = stages_of(backend, options, is_gluon=job.is_gluon)
    metadata = {"target": target, **vars(options)}
    descriptor_flags = sum(first <= RELEASE for first in (_FIRST_WITH_PADDING, _FIRST_WITH_ROUNDING))

    def lowered(stage: Stage, module: Any) -> Any:
        text = pipeline.lower(stage, module)
        return stages["ttir"](pipeline.parse(text), metadata) if text else module

    kept: dict[str, str] = {}

    def keep(stage: str, code: Any) -> None:
        if job.keeps_stages and stage in stages:
            kept[stage] = code if isinstance(code, str) else getattr(code, "str_nodebug", code.__str__)()

    module = pipeline.parse(job.ir)
    keep("glir", module)
    if "ttir" in stages:
        module = stages["ttir"](module, metadata)
    keep("ttir", module)
    products = sorted(set(re.findall(r"= tt\.dot\b.*?tensor<(?:\d+x)+(\w+)", str(module))))
    module = lowered("ttir", module)
    if handed := pipeline.lower("handover", module):
        return BackEndOutput(handed, pipeline.applied, products, descriptor_flags, handed_over=True, stages=kept)
    module = lowered("staging", module)
    module = pipeline.make_ttgir(lambda module: stages["ttgir"](module, metadata), module)
    if scheduled := pipeline.lower("scheduled", module):
        module = pipeline.parse(scheduled)
    keep("ttgir", module)
    # With Volta's matrix instructions, Triton 3.2 gives a tile that is transposed in shared memory the wrong swizzle.
    if "versionMajor = 1" in (text := str(module)) and re.search(r"tt\.trans\b.*memdesc", text):
        raise UnknownFormError(
            "has a tl.trans that feeds a tl.dot, which Triton 3.2 would miscompile. Load that tile transposed"
        )
    llvm_ir = pipeline.make_llir(lambda module: stages["llir"](module, metadata), module, job.shared_limit)
    keep("llir", llvm_ir)
    ptx = stages["ptx"](llvm_ir, metadata)
    return BackEndOutput(
        ptx,
        pipeline.applied,
        products,
        descriptor_flags,
        name=metadata["name"],
        num_warps=metadata["num_warps"],
        shared=metadata.get("shared") or 0,
        tmem_size=metadata.get("tmem_size") or 0,
        global_scratch_size=metadata.get("global_scratch_size") or 0,
        global_scratch_align=metadata.get("global_scratch_align") or 0,
        profile_scratch_size=metadata.get("profile_scratch_size") or 0,
        hidden_parameters=sum(f"{kind}_scratch_size" in metadata for kind in ("global", "profile")),
        descriptors=metadata.get("tensordesc_meta") or [],
        stages=kept,
    )
