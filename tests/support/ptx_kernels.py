"""Runs a few lines of PTX on a simulated card, with numpy's arrays as its memory. No driver is involved."""

import struct

from strata_build.simulator.gpu import Gpu, LoadedModule
from strata_build.simulator.options import Options
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for

_KERNEL = """
.version 8.8
.target {target}
.address_size 64
.extern .shared .align 16 .b8 tile[];
.visible .entry probe({parameters}) {{
  .reg .b64 %at<{count}>, %d<16>;
  .reg .b32 %thread, %block, %tile, %r<32>;
  .reg .b16 %h<16>;
  .reg .pred %p<8>;
  mov.u32 %thread, %tid.x;
  mov.u32 %block, %ctaid.x;
  mov.u32 %tile, tile;
  {loads}
  {body}
  ret;
}}
"""


def kernel_around(body, arrays, target="sm_75"):
    """The body finds the arrays' addresses in %at0, %at1 and so on, and shared memory's in %tile."""
    parameters = ", ".join(f".param .u64 array{number}" for number in range(arrays))
    loads = "\n".join(f"ld.param.u64 %at{number}, [array{number}];" for number in range(arrays))
    return _KERNEL.format(target=target, parameters=parameters, count=arrays + 1, loads=loads, body=body)


def simulate_ptx(ptx, arrays, *, arch=75, blocks=1, threads=32, shared=0, **options):
    extents = [(array.ctypes.data, array.nbytes) for array in arrays]
    gpu = Gpu(Device.typical(arch_for(arch)), Options(**options), lambda: extents)
    parameters = b"".join(struct.pack("Q", start) for start, _ in extents)
    assert not gpu.launch(LoadedModule(ptx).kernel("probe"), (blocks, 1, 1), (threads, 1, 1), shared, parameters)


def run_body(body, *arrays, **launch):
    simulate_ptx(kernel_around(body, len(arrays)), arrays, **launch)
