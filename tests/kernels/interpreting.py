"""A cache that runs each variant's Triton source on the CPU, with the config that the build chose for it.

It is for the archs and the platforms that the simulator does not cover.
"""

import functools
import os
import pkgutil
import re
import warnings
from unittest import mock

import numpy as np
import torch
from planning import PlanningCache

from strata_kernels import Descriptor
from strata_kernels.format.entries import OPTIONS

os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor


def _narrow(builder, source, target):
    """The interpreter truncates fp32 to bf16, and takes an integer for its bits. Compiled code rounds both."""
    if target.scalar != tl.bfloat16:
        return builder.cast_impl(source, target)
    return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


InterpreterBuilder.create_fp_trunc = InterpreterBuilder.create_si_to_fp = _narrow


class InterpretedCache(PlanningCache):
    def take(self, launch):
        variant = launch.variant
        arguments = {name: _for_triton(value, variant.signature[name]) for name, value in launch.arguments.items()}
        arguments |= {name: value for name, value in variant.meta.items() if name not in OPTIONS}
        # The interpreter patches triton.language again at each call of a helper, which takes half of its time.
        patch_once = mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang))
        with patch_once, warnings.catch_warnings():
            # numpy reports each overflow, and the kernels rely on some.
            warnings.simplefilter("ignore", RuntimeWarning)
            pkgutil.resolve_name(self.manifest.kernel(variant.kernel).function)[launch.grid](**arguments)


def _for_triton(value, spec):
    if isinstance(value, tuple):
        return tuple(map(_for_triton, value, spec))
    if spec == "fp32":  # the interpreter would keep Python's float, which cannot be divided by zero
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    if not isinstance(value, Descriptor):
        return value
    block = [int(size) for size in re.findall(r"\d+", spec.partition("[")[2])]
    return TensorDescriptor(value.base, list(value.shape), list(value.strides), block)
