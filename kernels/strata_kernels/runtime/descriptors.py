"""Launches that need work in Python each time: tensor descriptors, and global scratch."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from strata_kernels import _launcher
from strata_kernels.errors import LaunchError
from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import Arguments, Json, descriptor_rank, leaves
from strata_kernels.runtime.driver import current_stream
from strata_kernels.runtime.selection import Selection
from strata_matrix import Version

# Triton's metadata numbers three element types as the device does, which is not as CUtensorMapDataType does.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}
_TF32 = 11
_MAPS_KEPT = 4096
# Drivers up to this one set a bit in the map of a small tensor that makes TMA read past its end.
_LAST_FAULTY_DRIVER = Version(13, 1)
_SMALL_TENSOR = 128 * 1024
_FAULTY_BYTE = 10
_FAULTY_BIT = 0x20


class Descriptor:
    """A tensor descriptor that needs no Triton. Its block shape is the chosen config's."""

    block_shape = None

    def __init__(
        self,
        base: Any,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        padding: str = "zero",
    ) -> None:
        if padding not in ("zero", "nan"):
            raise LaunchError(f"A descriptor's padding is 'zero' or 'nan', not {padding!r}.")
        self.base = base
        self.padding = padding
        self.shape = base.shape if shape is None else shape
        self.strides = base.stride() if strides is None else strides


class ExpandingLaunch:
    def __init__(self, selection: Selection, variant: Variant, plan: _launcher.LaunchPlan) -> None:
        self._selection = selection
        self._variant = variant
        self._meta = variant.meta
        self.plan = plan
        self._ctas = selection.options_of(variant).num_ctas
        self._maps: dict[tuple[Any, ...], list[Any]] = {}
        self._ranks = [
            (name, descriptor_rank(leaf)) for name, spec in variant.signature.items() for leaf in leaves(spec)
        ]

    def __call__(self, grid: Any, bound: Arguments) -> None:
        self.plan.launch(*self.expanded(grid, bound))

    def expanded(self, grid: Any, bound: Arguments) -> tuple[Any, tuple[Any, ...]]:
        """The grid and the values for the plan. A tensor map is bytes."""
        if callable(grid):
            grid = grid(self._meta | bound)
        given = [leaf for name in self._variant.signature for leaf in leaves(bound[name])]
        encodings = iter(self._variant.descriptors)
        values = []
        for (name, rank), value in zip(self._ranks, given, strict=True):
            if not rank:
                values.append(value)
            elif encoding := next(encodings, None):
                values += self._remembered(name, rank, value, encoding)
            else:
                values += self._expand(name, rank, value, None)
        if self._variant.scratch[0]:
            values.append(self._scratch(math.prod(grid) * self._ctas * self._variant.scratch[0]))
        return grid, tuple(values)

    def _remembered(self, name: str, rank: int, descriptor: Any, encoding: Json) -> list[Any]:
        """A tensor map holds only an address and a geometry, and weights keep both from call to call."""
        flags = descriptor.padding, getattr(descriptor, "round_f32_to_tf32", False)
        key = id(encoding), descriptor.base.data_ptr(), tuple(descriptor.shape), tuple(descriptor.strides), flags
        if (expanded := self._maps.get(key)) is None:
            if len(self._maps) >= _MAPS_KEPT:
                self._maps.clear()
            expanded = self._maps[key] = self._expand(name, rank, descriptor, encoding)
        return expanded

    def _expand(self, name: str, rank: int, descriptor: Any, encoding: Json | None) -> list[Any]:
        base = descriptor.base
        shape = tuple(descriptor.shape)
        strides = tuple(descriptor.strides)
        size = base.dtype.itemsize
        steps = tuple(stride * size for stride in strides)
        if len(shape) != rank or len(steps) != rank or min(shape) < 1:
            raise LaunchError(f"{self._variant.label}: {name} needs {rank} positive sizes and strides, not {shape}.")
        if strides[-1] != 1 or base.data_ptr() % 16 or any(step % 16 or step < 0 for step in steps[:-1]):
            raise LaunchError(
                f"{self._variant.label}: {name} must start at a multiple of 16 bytes, with a last stride of 1 and "
                f"the others multiples of 16 bytes. Its strides are {strides}. Pass a contiguous copy."
            )
        pads_nan = descriptor.padding == "nan"
        rounds = getattr(descriptor, "round_f32_to_tf32", False)
        if encoding is None:
            flags = [pads_nan, rounds]
            taken = self._variant.descriptor_flags
            if any(flags[taken:]):
                raise LaunchError(
                    f"{self._variant.label}: {name} asks for padding or rounding that {self._variant.compiler} lacks. "
                    "Build the wheels with this program's Triton."
                )
            return [base, *shape, *strides, *flags[:taken], *shape, *strides]
        numbered: int = encoding["elem_type"]
        element = _TF32 if rounds else _HOST_ELEMENT_TYPES.get(numbered, numbered)
        sizes = (*shape[:-1], shape[-1] * 2) if encoding["fp4_padded"] else shape
        geometry = sizes[::-1], steps[::-1], tuple(encoding["block_size"][::-1])
        ordinal = self._selection.device.ordinal
        encoded = bytearray(
            _launcher.encode_tensor_map(ordinal, element, base.data_ptr(), *geometry, encoding["swizzle"], pads_nan)
        )
        last_byte = sum((extent - 1) * step for extent, step in zip(sizes, steps, strict=True))
        if self._selection.driver <= _LAST_FAULTY_DRIVER and last_byte + 1 < _SMALL_TENSOR:
            encoded[_FAULTY_BYTE] &= ~_FAULTY_BIT
        return [bytes(encoded), *shape, *strides]

    def _scratch(self, size: int) -> Any:
        ordinal = self._selection.device.ordinal
        allocation: Any = sys.modules.get("triton.runtime._allocation")
        allocator = allocation and allocation._allocator.get()
        if allocation and not isinstance(allocator, allocation.NullAllocator):
            return allocator(size, self._variant.scratch[1], current_stream(ordinal))
        import torch

        return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", ordinal))
