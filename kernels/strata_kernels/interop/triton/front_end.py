"""Runs Triton's own front end on a real kernel: its binding of arguments, annotations and options, then its IR.

A build compiles this IR, and a launch that the identity cannot vouch for compares its hash.
"""

import collections
import contextlib
import copy
import hashlib
import importlib
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from strata_kernels.format.entries import OPTIONS, LaunchOptions, same
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.format.signature import (
    FLOATS,
    INTEGERS,
    MISSING,
    ArgType,
    Arguments,
    Constants,
    Signature,
    Spec,
    triton_kind,
)
from strata_kernels.interop.triton.identity import Watched
from strata_kernels.interop.triton.launches import own_run, packs_rest, parse_options
from strata_kernels.interop.triton.values import stand_in
from strata_kernels.interop.triton.watching import watch_contents

_SYMBOL = r'@(?:"(?:[^"\\]|\\.)*"|[\w$.]+)'
_STRING = r'"(?:[^"\\]|\\.)*"'
TYPED_BY_CALLER = "_strata_typed_by_caller"  # set on a kernel whose signature overrules its annotations, as Inductor's
_lock = threading.RLock()


class _BoundError(Exception):
    """Carries what Triton was about to compile out of its launch path."""


class Source(NamedTuple):
    """What Triton's compiler is handed."""

    tritons: Any  # its own ASTSource
    target: Any
    resolved: Arguments  # all of its options
    signature: Signature
    options: LaunchOptions

    def make_ir(self) -> KernelIr:
        """Raises Triton's own errors."""
        text = self.print(lambda module: getattr(module, "str_nodebug", lambda: _without_locations(str(module)))())
        digest = hashlib.sha256(_number_helpers(text, noinline=True).encode()).hexdigest()
        is_gluon = getattr(self.tritons.fn, "is_gluon", bool)()
        return KernelIr(_number_helpers(text, noinline=False), digest, is_gluon, self.signature, self.options)

    def print(self, as_text: Callable[[Any], str]) -> str:
        """Runs the front end, and gives its module to `as_text`."""
        from triton._C.libtriton import ir
        from triton.compiler.compiler import make_backend

        with _lock, _any_function_hashes():
            backend = make_backend(self.target)
            parsed = parse_options(backend, self.resolved | {"num_ctas": self.options.num_ctas})
            # Triton refuses this type for the archs that lack it. It is lowered for them.
            vars(parsed).update(supported_fp8_dtypes=tuple(sorted({*parsed.supported_fp8_dtypes, "fp8e4nv"})))
            context = ir.context()
            ir.load_dialects(context)
            backend.load_dialects(context)
            # Releases before 3.5 take fewer of these.
            getter = backend.get_codegen_implementation
            codegen = getter(parsed) if getter.__code__.co_argcount > 1 else getter()
            arguments = self.target, parsed, codegen, backend.get_module_map(), context
            make_ir = self.tritons.make_ir
            return as_text(make_ir(*arguments[-(make_ir.__code__.co_argcount - 1) :]))


def bind_source(
    kernel: Any,
    signature: Signature,
    constants: Arguments,
    options: LaunchOptions,
    real: Arguments | None = None,
) -> Source:
    """For the GPU that device queries answer as. Raises Triton's own errors. `real` are a launch's own arguments."""
    is_gluon = getattr(kernel, "is_gluon", bool)()
    given = real or {}
    values = {name: stand_in(spec, given.get(name, MISSING), is_gluon=is_gluon) for name, spec in signature.items()}
    if hasattr(kernel, TYPED_BY_CALLER):
        kernel = copy.copy(kernel)
        kernel.params = [copy.copy(param) for param in kernel.params]
        for param in kernel.params:
            param.annotation_type = ""
    with _lock, _any_function_hashes():
        source, target, resolved = _bind(kernel, values | constants, options._asdict() | {"num_ctas": 1})
    return Source(source, target, resolved, _settle_types(kernel, source, signature), options)


def import_what_it_needs() -> None:
    """For a process that forks for each run. Triton's binder would import torch, which no stand-in needs."""
    for name in ("triton.compiler.code_generator", "triton.language.extra.cuda", "triton.experimental.gluon"):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    stand_in_torch = types.ModuleType("torch")
    vars(stand_in_torch).update(Tensor=type("Tensor", (), {}))
    sys.modules.setdefault("torch", stand_in_torch)
    try:
        getattr(sys.modules["triton.runtime.jit"], "mangle_type", int)(0)
    finally:
        if sys.modules["torch"] is stand_in_torch:
            del sys.modules["torch"]


def globals_read_by(objects: list[Any]) -> list[Watched]:
    """Those that Triton's own JIT would watch. Unlike the identity, it follows the methods of aggregates."""
    watched: list[Watched] = []
    for function in filter(triton_kind, objects):
        twin = copy.copy(function)  # a hash that fails half-way stays in the function
        twin.hash = None
        with contextlib.suppress(RuntimeError):
            _ = twin.cache_key
        for (name, _), (_, scope) in twin.used_global_vals.items():
            value = scope.get(name, MISSING)
            watched += [(scope, name, value), *([watch_contents(value)] if triton_kind(value) == "constexpr" else [])]
    return watched


def _bind(kernel: Any, values: Arguments, options: Constants) -> tuple[Any, Any, dict[str, Any]]:
    """Takes a launch through JITFunction.run up to its compile, on a copy whose caches are empty."""

    def stop(source: Any, target: Any, options: Constants) -> None:
        raise _BoundError(source, target, options)

    twin = copy.copy(kernel)
    twin.__class__ = type(
        type(kernel).__name__, (type(kernel),), {"compile": property(lambda _: stop, lambda *_: None)}
    )
    vars(twin).update(cache=collections.defaultdict(dict), device_caches=collections.defaultdict(twin.create_binder))
    vars(twin).update(binder=None, pre_run_hooks=[], _call_hook=lambda *args, **kwargs: None)
    # A parameter with an option's name goes by position, so that each of the two keeps its own value.
    names = kernel.arg_names
    rest = packs_rest(kernel)
    shadowed = {name: value for name, value in options.items() if name in names}
    apart = [names.index(name) + 1 for name, value in shadowed.items() if not same(value, values[name])]
    by_position = names[: names.index(rest)] if rest else names[: max(apart, default=0)]
    args = [*map(values.pop, by_position), *(values.pop(rest) if rest else ())]
    # An old release refuses an option that it lacks, even at its default.
    known = importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions.__dataclass_fields__
    wanted = {name: value for name, value in options.items() if name in known or value != OPTIONS.get(name, MISSING)}
    keywords = {name: value for name, value in wanted.items() if name not in shadowed} | values
    try:
        own_run()(twin, *args, grid=None, warmup=True, **keywords)
    except _BoundError as bound:
        source, target, resolved = bound.args
        source.fn = kernel
        return source, target, resolved | shadowed
    raise RuntimeError("Triton's launch path ended without compiling. Something else has patched JITFunction.run")


def _settle_types(kernel: Any, source: Any, signature: Signature) -> Signature:
    """An annotation decides a type. Without one the spec does, which matters where strata.toml declares an i8, say."""
    settled = dict(signature)
    for param in kernel.params:
        name = param.name
        folded = name in source.constants or source.signature.get(name, "constexpr") == "constexpr"
        if name not in signature or folded:
            continue
        if getattr(param, "annotation_type", ""):
            settled[name] = _as_annotated(name, signature[name], ArgType(source.signature[name]))
        else:
            settled[name], source.signature[name] = _as_declared(signature[name], source.signature[name])
    return settled


def _as_annotated(name: str, spec: Spec, annotation: ArgType) -> Spec:
    if isinstance(spec, ArgType):
        aligned = "16" if spec.hint == "16" else ""
        if annotation.is_pointer and spec.is_pointer:
            return spec  # the tensor keeps its own dtype, and the kernel reads it as the annotation says
        if annotation.is_pointer and spec.base in INTEGERS:
            return ArgType.of("u64", aligned)
        if annotation.is_pointer and spec in ("none", "null"):
            return ArgType("null")
        if not annotation.is_pointer and spec.base in INTEGERS | FLOATS:
            return ArgType.of(annotation.base, aligned if annotation in INTEGERS and annotation != "u1" else "")
    raise TypeError(f"{name} is annotated as {annotation}, and cannot take {spec}")


def _as_declared(spec: Spec, tritons: Any) -> tuple[Spec, Any]:
    """The spec and Triton's type, made to agree."""
    if isinstance(tritons, tuple):
        items: Any = spec["items"] if isinstance(spec, dict) else spec
        pairs = [_as_declared(*pair) for pair in zip(items, tritons, strict=True)]
        specs = [pair[0] for pair in pairs]
        types = getattr(tritons, "_make", tuple)(pair[1] for pair in pairs)
        return spec | {"items": specs} if isinstance(spec, dict) else specs, types
    if tritons == "constexpr" or not isinstance(spec, str) or spec.base not in INTEGERS | FLOATS:
        return spec, tritons
    return ArgType(spec.base) if spec.hint == "1" else spec, tritons if spec.base == "u1" else spec.base


@contextlib.contextmanager
def _any_function_hashes() -> Iterator[None]:
    """The front end hashes each function that it calls, and Triton's hash refuses one that calls plain Python.

    That protects Triton's cache, and the IR's own hash needs no such care. The change lasts for the block, and holds
    for this thread alone.
    """
    callable_class = getattr(sys.modules["triton.runtime.jit"], "JITCallable", None)
    if not callable_class:
        yield
        return
    original = callable_class.cache_key
    thread = threading.get_ident()

    def cache_key(function: Any) -> str:
        return f"{id(function):x}" if threading.get_ident() == thread else str(original.fget(function))

    callable_class.cache_key = property(cache_key)
    try:
        yield
    finally:
        callable_class.cache_key = original


def _without_locations(text: str) -> str:
    """For releases before 3.4, whose locations are all references to a table."""
    text = re.sub(r"^#loc\d* = .*\n", "", text, flags=re.MULTILINE)
    return re.sub(
        rf"{_STRING}| loc\((?:#loc\d*|unknown|{_STRING}:\d+:\d+)\)",
        lambda found: "" if found[0][0] == " " else found[0],
        text,
    )


def _number_helpers(text: str, *, noinline: bool) -> str:
    """A helper's name holds its module's and its constants' addresses. One that is not inlined shows in the PTX."""
    helpers = re.findall(rf"tt\.func private ({_SYMBOL})(.*)", text)
    names = {
        name: f"@helper.{index}"
        for index, (name, rest) in enumerate(helpers)
        if noinline or "noinline = true" not in rest
    }
    return re.sub(f"{_SYMBOL}|{_STRING}", lambda found: names.get(found[0], found[0]), text)
