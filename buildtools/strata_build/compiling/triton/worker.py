"""Turns the front end's IR into PTX, with one Triton's back end. It needs neither the project nor torch."""

import importlib
import os
import re
import tempfile
import types
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.driver import driver

from strata_build.execution.forking import Channel

METADATA = ("name", "num_warps", "shared", "tmem_size", "global_scratch_size", "global_scratch_align")
_FIRST_WITH_PADDING, _FIRST_WITH_ROUNDING = (3, 5), (3, 7)
RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))


def parse_module(text: str, backend: Any) -> Any:
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    # Triton parses only files. A path under /proc leaves nothing behind if the job is killed.
    with tempfile.TemporaryFile() as file:
        file.write(text.encode())
        file.flush()
        module = ir.parse_mlir_module(f"/proc/self/fd/{file.fileno()}", context)
    module.context = context
    return module


def stages_of(backend: Any, options: Any, *, is_gluon: bool) -> dict[str, Any]:
    """Triton's own, without ptxas."""
    stages: dict[str, Any] = {}
    language = getattr(importlib.import_module("triton.backends.compiler"), "Language", None)
    backend.add_stages(stages, options, *([language.GLUON if is_gluon else language.TRITON] if language else []))
    return {name: stage for name, stage in stages.items() if name != "cubin"}


def compile_job(job: dict[str, Any]) -> dict[str, Any]:
    target = GPUTarget("cuda", job["arch"], 32)
    driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
    os.environ.update(job["settings"])
    backend = make_backend(target)
    options = backend.parse_options(job["options"] | {"ptx_version": job["ptx_version"]})
    module, metadata = parse_module(job["ir"], backend), {"target": target, **vars(options)}
    narrow_dot = False
    for name, stage in stages_of(backend, options, is_gluon=job["is_gluon"]).items():
        module = stage(module, metadata)
        if name == "ttir":
            narrow_dot = bool(re.search(r"tt\.dot\b.*tensor<[\dx]+x(b?f16|i8|f8)", str(module)))
        # With Volta's matrix instructions, Triton 3.2 gives a tile that is transposed in shared memory the wrong swizzle.
        if name == "ttgir" and "versionMajor = 1" in str(module) and re.search(r"tt\.trans\b.*memdesc", str(module)):
            raise ValueError("it would miscompile a tl.trans that feeds a tl.dot; load that tile transposed")
    return {name: metadata.get(name) or 0 for name in METADATA} | {
        "ptx": module,
        "narrow_dot": narrow_dot,
        "hidden_parameters": sum(f"{kind}_scratch_size" in metadata for kind in ("global", "profile")),
        "profile_scratch_size": metadata.get("profile_scratch_size") or 0,
        "descriptors": metadata.get("tensordesc_meta") or [],
        "descriptor_flags": (RELEASE >= _FIRST_WITH_PADDING) + (RELEASE >= _FIRST_WITH_ROUNDING),
        "triton": triton.__version__,
        "lowerings": [],
    }


def main() -> None:
    Channel().serve(compile_job)
