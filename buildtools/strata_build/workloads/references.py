"""Plain Triton's counterpart of a variant, for the same launch."""

import functools
import re
from typing import Any

from strata_kernels.format.entries import Variant
from strata_kernels.format.signature import Arguments
from strata_kernels.interop.triton.front_end import TYPED_BY_CALLER
from strata_kernels.interop.triton.launches import unwrap
from strata_kernels.interop.triton.plain_kernel import NoReferenceError, PlainKernel
from strata_kernels.interop.triton.settings import default_options
from strata_kernels.interop.triton.values import decode_constant, resolve
from strata_kernels.runtime.selection import Selection
from strata_matrix import ARCHS


class Reference:
    """Its members raise NoReferenceError."""

    def __init__(self, selection: Selection, variant: Variant, function: Any) -> None:
        """`function` is the jitted one, or None for a launch through `cache.kernel`."""
        self._selection = selection
        self._variant = variant
        self._given = function

    @functools.cached_property
    def own_ptx(self) -> str:
        """The variant's."""
        return self._selection.manifest.read(self._variant.ptx, self._variant.ptx_sha256).decode()

    @functools.cached_property
    def function(self) -> Any:
        if self._given is not None:
            return self._given
        entry = self._selection.manifest.kernel(self._variant.kernel)
        assert entry
        try:
            return unwrap(resolve(entry.function))
        except (ImportError, AttributeError) as error:
            raise NoReferenceError(
                f"its source, {entry.function}, cannot be imported ({error}). Use --project, or set PYTHONPATH"
            ) from None

    @functools.cached_property
    def plain(self) -> PlainKernel:
        version = int("".join(re.findall(r"\.version (\d+)\.(\d)", self.own_ptx)[0]))
        is_typed = self._given is None or hasattr(self.function, TYPED_BY_CALLER)
        arch = self._selection.cell.arch
        device = self._selection.device
        # Below sm89, plain Triton rounds e5m2 in its own way, and a wheel rounds as sm89 does.
        if any(lowering.name == "fp8" for lowering in self._variant.lowerings):
            first = next(each for each in ARCHS if "fp8" in each.features)
            if first.number <= device.number or device.is_simulated:
                arch = first
                version = first.ptx.major * 10 + first.ptx.minor
        return PlainKernel(self.function, arch, device, version, self._variant.signature if is_typed else {})

    def values(self, bound: Arguments) -> dict[str, Any]:
        """A launch by name leaves its config to the wheel. Any other is passed on as the program made it."""
        if self._given is not None:
            # A launch through a handle names no options.
            options = self._variant.options._asdict().items() - default_options().items()
            return {name: value for name, value in options if name not in self._given.arg_names} | bound
        built = self._variant.constants | self._variant.config
        values = {name: bound[name] for name in self._variant.signature}
        return {name: decode_constant(value) for name, value in built.items()} | values
