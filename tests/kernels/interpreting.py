"""A cache that runs each variant's Triton source on the CPU, with the config that the build chose for it."""

import functools
import os
import pkgutil
import re
import warnings
from unittest import mock

import torch

from strata_kernels import Descriptor
from strata_kernels.format.entries import OPTIONS
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.matching import Call, choose_variant
from strata_kernels.runtime.selection import Selection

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


class InterpretedCache:
    def __init__(self, manifest):
        self._manifest = manifest

    def selection(self, device=None):
        arch = self._manifest.cell.arch
        card = Device(0, arch.card, arch.number, arch.sm_count, arch.shared_limit)
        return Selection(self._manifest, card, self._manifest.cell.driver_floor, replayed=False)

    def kernel(self, name):
        return InterpretedKernel(self._manifest, self._manifest.kernel(name))


class InterpretedKernel:
    def __init__(self, manifest, entry):
        self._manifest, self._entry = manifest, entry

    def select(self, *args, **kwargs):
        return choose_variant(self._manifest, Call(self._entry, self._named(args) | kwargs))

    def __getitem__(self, grid):
        def launch(*args, **kwargs):
            variant = self.select(*args, **kwargs)
            arguments = {name: _for_triton(value, variant.signature[name]) for name, value in self._named(args).items()}
            arguments |= {name: value for name, value in variant.settings.items() if name not in OPTIONS}
            # The interpreter patches triton.language again at each call of a helper, which takes half of its time.
            patch_once = mock.patch.object(interpreter, "_patch_lang", functools.cache(interpreter._patch_lang))
            with patch_once, warnings.catch_warnings():
                # numpy reports each overflow, and the kernels rely on some.
                warnings.simplefilter("ignore", RuntimeWarning)
                pkgutil.resolve_name(self._entry.function)[grid(arguments) if callable(grid) else grid](**arguments)

        return launch

    def _named(self, args):
        return dict(zip(self._entry.parameters, args, strict=False))


def _for_triton(value, spec):
    if not isinstance(value, Descriptor):
        return value
    block = [int(size) for size in re.findall(r"\d+", spec.partition("[")[2])]
    return TensorDescriptor(value.base, list(value.shape), list(value.strides), block)
