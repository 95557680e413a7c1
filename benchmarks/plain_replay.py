"""Plain Triton's JIT for an older arch, replayed on this GPU: the peer of live compiles under STRATA_KERNELS_AS."""

import triton
from triton.compiler import CompiledKernel

from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.patches import Patches
from strata_kernels.runtime.driver import Device
from strata_matrix import parse_archs


def replay_plain_triton(arch: str) -> None:
    """Triton compiles and checks limits as for that card, with none of our lowerings, and the driver loads its PTX."""
    answer_as(Device.typical(parse_archs(arch)[0]))
    own = triton.runtime.driver.default
    own.get_current_target = triton.runtime.driver.active.get_current_target

    def load_ptx(initialise, kernel, *args):
        initialise(kernel, *args)
        kernel.kernel = kernel.asm["ptx"].encode()

    Patches().wrap(CompiledKernel, "__init__", load_ptx)
