"""One specialisation of a kernel that is to be compiled, and what proves that an image is of just that."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from strata_kernels.format.entries import APART, OPTIONS, LaunchOptions
from strata_kernels.format.signature import (
    Arguments,
    Constants,
    NotAValueError,
    Signature,
    canonical,
    encode_constant,
    passed_objects,
)
from strata_kernels.interop.device_queries import on_device
from strata_kernels.interop.triton.identity import Watched, identify
from strata_kernels.interop.triton.launches import is_launch_path_replaced, parse_options
from strata_kernels.interop.triton.settings import Settings, current_settings, relevant_settings, split_settings
from strata_kernels.interop.triton.specialising import spec_for, stated_spec
from strata_kernels.interop.triton.unread import unread_constexprs
from strata_kernels.live.installation import why_left_to_triton
from strata_kernels.live.syntax import kept_syntax

if TYPE_CHECKING:
    from strata_kernels.format.kernel_ir import KernelIr
    from strata_kernels.interop.triton.front_end import Source

Bind = Callable[[Arguments, LaunchOptions], "Source"]  # from the constexprs and the options


class LeftToTritonError(Exception):
    """The compiler driver cannot take a job that plain Triton may. The message says why."""


class NeedsJitError(Exception):
    """Only Triton's own JIT can bind this launch. Its compile is live all the same. The message says why."""


class Wanted:
    """Making one runs nothing of Triton's compiler. Its `proof` may."""

    def __init__(
        self,
        kernel: Any,
        device: int,
        signature: Signature,
        values: Arguments,
        options: LaunchOptions,
        settings: Settings,
        bind: Bind,
        stated: Any = None,
    ) -> None:
        """`values` has at least the constexprs. `stated` is whatever else a caller of `triton.compile` has said."""
        if reason := why_left_to_triton(settings):
            raise LeftToTritonError(reason)
        self.kernel = kernel
        self.device = device
        self.signature = signature
        self.constexprs = {name: values.get(name) for name in kernel.arg_names if name not in signature}
        self.options = options
        self._bind = bind
        self._stated = stated
        self.passed = passed_objects([*values.values(), stated])
        with on_device(device):
            self.identity = identify(kernel, self.passed, kept_syntax)
        self.settings = relevant_settings(settings, has_dot=self.identity.has_dot)

    @functools.cached_property
    def constants(self) -> Constants:
        """With the name of its class for a value that a manifest cannot spell."""
        return {name: _encoded(value) for name, value in self.constexprs.items()}

    @functools.cached_property
    def unproved(self) -> str | None:
        try:
            encode_constant([*self.constexprs.values(), self._stated])
        except NotAValueError as error:
            return f"it is given {error}"
        return self.identity.unproved

    @functools.cached_property
    def proof(self) -> str:
        """Equal only where plain Triton would compile the same code. Raises Triton's own errors."""
        meaning = self.ir.hash if self.unproved else [self.identity.hash, encode_constant(self._stated)]
        unread = [] if self.unproved else unread_constexprs(self.kernel, self.identity, kept_syntax)
        constants = {name: value for name, value in self.constants.items() if name not in unread}
        return canonical([self.kernel.__name__, meaning, self.signature, constants, self.options, self.settings])

    def watched(self) -> list[Watched]:
        """What must stay as it is for the proof to hold."""
        if not self.unproved:
            return self.identity.watched
        from strata_kernels.interop.triton.front_end import globals_read_by

        return self.identity.watched + globals_read_by([self.kernel, *self.passed])

    @functools.cached_property
    def ir(self) -> "KernelIr":
        return self.front_end(self.options)

    def front_end(self, options: LaunchOptions) -> "KernelIr":
        from dataclasses import replace

        with on_device(self.device):
            try:
                return replace(self.source(options).make_ir(), settings=self.settings)
            except Exception as error:
                sys.modules["triton.compiler.compiler"].filter_traceback(error)
                raise

    def source(self, options: LaunchOptions) -> "Source":
        # A constexpr with an option's name follows that option, as it does in a build.
        changed = {name: value for name, value in options._asdict().items() if value != getattr(self.options, name)}
        return self._bind({name: changed.get(name, value) for name, value in self.constexprs.items()}, options)


def _encoded(value: Any) -> Any:
    try:
        return encode_constant(value)
    except NotAValueError as error:
        return {"opaque": str(error)}


def wanted_for_launch(kernel: Any, bound: Arguments, device: int) -> Wanted:
    """Raises LeftToTritonError or NeedsJitError."""
    declared = sys.modules["triton.backends.nvidia.compiler"].CUDAOptions.__dataclass_fields__
    for name in bound.keys() - kernel.arg_names - OPTIONS.keys():
        if name[0] != APART and bound[name] is not None and bound[name] != getattr(declared.get(name), "default", None):
            raise LeftToTritonError(f"it sets {name}")
    if is_launch_path_replaced():
        raise NeedsJitError("something else has patched JITFunction.run")
    if absent := [name for name in kernel.arg_names if name not in bound]:
        raise NeedsJitError(f"{absent[0]} is missing")
    try:
        signature = {each.name: spec_for(each, bound[each.name]) for each in kernel.params if not each.is_constexpr}
        encode_constant([bound[name] for name in kernel.arg_names if name not in signature])
    except NotAValueError as error:
        raise NeedsJitError(f"one is {error}") from None

    def bind(constexprs: Arguments, options: LaunchOptions) -> "Source":
        from strata_kernels.interop.triton.front_end import bind_source

        return bind_source(kernel, signature, constexprs, options, bound)

    return Wanted(kernel, device, signature, bound, *split_settings(kernel, bound, current_settings()), bind)


def wanted_for_source(source: Any, target: Any, given: Arguments, device: int) -> Wanted:
    """For a call of `triton.compile`. Raises LeftToTritonError."""
    compiler = sys.modules["triton.compiler.compiler"]
    if not isinstance(source, compiler.ASTSource):
        raise LeftToTritonError("it is a file of IR")
    kernel = source.fn
    settings = split_settings(kernel, {}, current_settings())[1]
    if reason := why_left_to_triton(settings):
        raise LeftToTritonError(reason)
    backend = compiler.make_backend(target)
    resolved = vars(parse_options(backend, given))
    usual = vars(backend.parse_options({}))
    if unusual := [name for name in resolved if name not in OPTIONS and resolved[name] != usual[name]]:
        raise LeftToTritonError(f"it sets {unusual[0]}")
    options = LaunchOptions(**{name: resolved[name] for name in OPTIONS})
    # Triton's launcher takes the arguments in the order of this signature.
    if list(source.signature) != [name for name in kernel.arg_names if name in source.signature]:
        raise LeftToTritonError("its signature is not in the order of its parameters")
    paths = {name: (index,) for index, name in enumerate(kernel.arg_names)}
    passed = {
        name: kind
        for name, kind in source.signature.items()
        if kind != "constexpr" and paths[name] not in source.constants
    }
    try:
        signature = {name: stated_spec(kind, paths[name], source) for name, kind in passed.items()}
    except NotAValueError as error:
        raise LeftToTritonError(f"it takes {error}") from None
    values = {name: source.constants[path] for name, path in paths.items() if path in source.constants}

    def bind(constexprs: Arguments, options: LaunchOptions) -> "Source":
        from strata_kernels.interop.triton.front_end import Source

        changed = copy.copy(source)
        changed.constants = source.constants | {paths[name]: constexprs[name] for name in values}
        return Source(changed, target, resolved | options._asdict(), signature, options)

    stated = [*source.signature.items()], sorted(source.attrs.items()), [*source.constants.items()]
    return Wanted(kernel, device, signature, values, options, settings, bind, stated)
