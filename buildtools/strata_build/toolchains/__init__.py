"""The compilers of each cell: pinned by the matrix, installed on first use."""

from strata_build.toolchains.compilers import CudaToolchain, HostCompiler, LockedPython, clean_env, cuda_toolchain
from strata_build.toolchains.components import Component

__all__ = ["Component", "CudaToolchain", "HostCompiler", "LockedPython", "clean_env", "cuda_toolchain"]
