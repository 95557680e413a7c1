"""Compares the PTX that is served with what plain Triton compiles for the same launch. It needs no GPU."""

import os
import re


def code_of(ptx):
    return [line for line in (line.partition("//")[0].strip() for line in ptx.splitlines()) if line]


def compare_with_plain_triton(activate, workload, cache_folder):
    """Gives the variants that were compared. Only in an isolated test, with the stand-in driver started."""
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    from strata_kernels.activation import serving

    os.environ.update(TRITON_CACHE_DIR=str(cache_folder), TRITON_DISABLE_LINE_INFO="1")
    plain_run, make_launcher, served, compared = triton.JITFunction.run, serving.make_launcher, [], []
    serving.make_launcher = lambda *found: served.append(found) or make_launcher(*found)
    CUDABackend.make_cubin = lambda *arguments: b"unused"  # Triton's ptxas may be older than the cell's
    activate()
    our_run = triton.JITFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        our_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        while served:
            selection, variant = served.pop()
            if variant.lowerings or variant.general:
                continue
            ours = selection.manifest.read(variant.ptx, variant.ptx_sha256).decode()
            version = int("".join(re.search(r"\.version (\d)\.(\d)", ours).groups()))
            theirs = plain_run(kernel, *args, grid=grid, warmup=True, ptx_version=version, **kwargs)
            assert code_of(ours) == code_of(theirs.asm["ptx"]), variant.label
            assert variant.shared == theirs.metadata.shared
            compared.append(variant)

    triton.JITFunction.run = run
    workload()
    return compared
