"""Puts a case into a kernel, and runs that on the simulator or through the CUDA driver."""

import ctypes
import re

import numpy as np

from strata_build.simulator.compiling import functions_of
from strata_build.simulator.ptx.flattening import flatten
from strata_build.simulator.ptx.steps import Step
from strata_build.simulator.ptx.storage import ModuleMemory
from strata_build.simulator.ptx.syntax import parse
from strata_kernels.lowering.ptx.hidden_operands import KEPT_PAIRS
from support.instructions.values import register_bits
from support.ptx_kernels import kernel_around, simulate_ptx

THREADS = 64  # in a block
_SHARED = 128 * THREADS
_PLACES = """
.reg .b64 %in, %out, %global;
.reg .b32 %shared;
mad.lo.u32 %r0, %block, 64, %thread;
mad.wide.u32 %in, %r0, 8, %at0;
mad.wide.u32 %out, %r0, 8, %at1;
mad.wide.u32 %global, %r0, 16, %at2;
mad.lo.u32 %shared, %thread, 16, %tile;
"""


def scope_of(case, load, store):
    """`load(n)` puts the nth source in %d0. `store(n)` takes the nth result from %r0 and, its upper half, %r1."""
    kinds = [*case.results, *case.sources]
    widths = [register_bits(case, kind) for kind in kinds]
    lines = [f".reg .{'pred' if kind == 'pred' else f'b{widths[n]}'} v{n};" for n, kind in enumerate(kinds)]
    for n in range(len(case.results), len(kinds)):
        narrowed = f"setp.ne.u64 v{n}, %d0, 0;" if kinds[n] == "pred" else f"cvt.u{widths[n]}.u64 v{n}, %d0;"
        lines += [load(n - len(case.results)), narrowed]
    lines.append(re.sub(r"\$(?=\d)", "v", case.body))
    for n, kind in enumerate(case.results):
        widened = f"selp.u64 %d0, 1, 0, v{n};" if kind == "pred" else f"cvt.u64.u{widths[n]} %d0, v{n};"
        lines += [widened, "mov.b64 {%r0, %r1}, %d0;", store(n)]
    return "\n".join(["{", *lines, "}"])


def ptx_of(case, count=THREADS):
    """For `count` threads. Its arrays are the sources, the results, and 16 bytes for each thread."""
    scope = scope_of(
        case,
        lambda n: f"ld.global.u64 %d0, [%in+{8 * count * n}];",
        lambda n: f"st.global.v2.u32 [%out+{8 * count * n}], {{%r0, %r1}};",
    )
    return kernel_around(_PLACES + scope, 3, case.target)


def forms_in(ptx):
    module = parse(ptx)
    steps = flatten(module, ModuleMemory(module.variables), module.functions["probe"]).steps
    return {step.form for step in steps if isinstance(step, Step) and step.form}


def compile_together(kernels):
    """Which is far quicker than one at a time."""
    functions_of(form for ptx in kernels for form in forms_in(ptx))


def _arrays(case, inputs):
    count = inputs.shape[1]
    return [inputs, np.zeros((len(case.results), count), np.uint64), np.zeros(2 * count, np.uint64)]


def simulated(case, inputs, change=str):
    """`change` may rewrite the kernel's PTX."""
    arrays = _arrays(case, inputs)
    count = inputs.shape[1]
    simulate_ptx(
        change(ptx_of(case, count)), arrays, arch=120, blocks=count // THREADS, threads=THREADS, shared=_SHARED
    )
    return arrays[1]


def through_the_driver(case, inputs):
    import torch

    driver = ctypes.CDLL("libcuda.so.1")
    count = inputs.shape[1]
    tensors = [torch.tensor(array.view(np.int64), device="cuda") for array in _arrays(case, inputs)]
    module = ctypes.c_void_p()
    function = ctypes.c_void_p()
    ptx = ptx_of(case, count)
    if remedied := KEPT_PAIRS.rewrite(ptx):  # the driver's ptxas has that fault
        ptx = remedied.text
    assert driver.cuModuleLoadData(ctypes.byref(module), ptx.encode()) == 0, case.name
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, b"probe") == 0
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    parameters = (ctypes.c_void_p * 3)(*map(ctypes.addressof, pointers))
    sizes = count // THREADS, 1, 1, THREADS, 1, 1, _SHARED
    assert driver.cuLaunchKernel(function, *sizes, None, parameters, None) == 0, case.name
    return tensors[1].cpu().numpy().view(np.uint64)
