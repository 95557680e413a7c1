"""CUDA libraries that need another project's headers and libraries."""

import sys

import pytest

import strata_kernels
from strata_kernels.binary import read_binary

TVM_FFI = """
dependencies = ["apache-tvm-ffi"]

[cuda.twice]
sources = ["twice.cu"]
include = [{ package = "tvm_ffi", path = "include" }]
libraries = [{ package = "tvm_ffi", path = "lib/libtvm_ffi.so" }]
"""
TWICE = """
#include <tvm/ffi/function.h>
__global__ void unused(int* x) { *x *= 2; }
int Twice(int x) { return 2 * x; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(twice, Twice);
"""


@pytest.mark.isolated
def test_tvm_ffi_loads_a_library_by_its_path(project, machine):
    import ctypes

    import tvm_ffi

    from strata_build.toolchains import cuda_toolchain

    manifest = project.write(TVM_FFI, twice_cu=TWICE).built("sm75")
    ctypes.CDLL(cuda_toolchain(manifest.cell).target_folder() / "lib/libcudart.so.12")
    sys.path.insert(0, str(project.site))
    machine.start(75)
    assert tvm_ffi.load_module(strata_kernels.load("demo").library_path("twice")).twice(21) == 42


def test_cublas_is_linked_and_becomes_a_dependency(project):
    source = '#include <cublas_v2.h>\nextern "C" int make(cublasHandle_t* handle) { return cublasCreate(handle); }'
    manifest = project.write('[cuda.blas]\nsources = ["blas.cu"]\nlibraries = ["cublas"]', blas_cu=source).built("sm75")
    assert "libcublas.so.12" in read_binary(f"{manifest.folder}/{manifest.libraries()[0].file}").needed
    assert "nvidia-cublas-cu12<13,>=12" in next(project.site.glob("demo_sm75*/METADATA")).read_text()
