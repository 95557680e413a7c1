"""Plain Triton's own JIT on a real kernel, as the reference that a wheel's image is compared with."""

import collections
import contextvars
import copy
import functools
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Any

from strata_kernels.errors import StrataError
from strata_kernels.format.entries import APART, OPTIONS
from strata_kernels.format.signature import FLOATS, INTEGERS, MISSING, Arguments, Constants, Signature, Spec
from strata_kernels.interop.device_queries import on_device, real_device
from strata_kernels.interop.triton.arithmetic import Arithmetic, read_arithmetic
from strata_kernels.interop.triton.compiles import own_compiler
from strata_kernels.interop.triton.launches import own_run, packs_rest
from strata_kernels.interop.triton.values import declared_descriptor
from strata_kernels.runtime.driver import Device
from strata_matrix import ARCHS, Arch, Target

_COMPILE_SECONDS = 900


class NoReferenceError(StrataError):
    """Plain Triton cannot compile a launch for any arch that this GPU runs."""


def reference_archs(wanted: Arch, gpu: Device) -> list[int]:
    """The wheel's own arch, and then each newer one that has more features, up to the GPU's.

    The nearer an arch is, the more of the wheel's arithmetic it shares, such as exact fp32 products.
    """
    found = {wanted.features: wanted.number}
    for arch in (each for each in ARCHS if each.number > wanted.number):
        target = Target.parse(arch.triton_target)
        # The simulator runs the PTX of every arch whose code is portable.
        is_replayed = arch.number < gpu.number and not target.why_not(gpu.number, ptx=True)
        if is_replayed or (gpu.is_simulated and not target.suffix):
            found.setdefault(arch.features, arch.number)
    return list(found.values()) if gpu.is_simulated else list(dict.fromkeys([*found.values(), gpu.number]))


class PlainKernel:
    """A copy of a jitted function with caches of its own. Its device queries are answered as the program's are.

    Triton's disk cache doesn't know those answers, so the process should have a cache folder to itself.
    """

    def __init__(self, kernel: Any, arch: Arch, gpu: Device, ptx_version: int, declared: Signature) -> None:
        """`declared` holds the types that strata.toml gives the arguments, where Triton is not to choose them."""
        self._archs = reference_archs(arch, gpu)
        self._gpu = gpu
        self._ptx_version = ptx_version
        self._declared = declared
        self._options: set[str] = set(OPTIONS)
        self._refusal: str | None = None
        self._twin = copy.copy(kernel)
        vars(self._twin).update(device_caches=collections.defaultdict(self._create_binder), pre_run_hooks=[])
        vars(self._twin).update(_call_hook=lambda *args, **kwargs: None)

    def compile(self, values: Arguments) -> Arithmetic:
        """Gets a launch with these arguments and options ready. Raises NoReferenceError."""
        if not self._refusal:
            self._options |= values.keys() - set(self._twin.arg_names)
            try:
                compiled = self._run(None, values, warmup=True)
            except Exception as error:
                self._refusal = _summary(error)
            else:
                takes_address = any(
                    str(kind).startswith("*") and isinstance(values.get(name), int)
                    for name, kind in compiled.src.signature.items()
                )
                ir = compiled.asm.get("ttir") or compiled.asm["ttgir"]
                return read_arithmetic(compiled.metadata.target.arch, ir, compiled.asm["ptx"], takes_address)
        raise NoReferenceError(f"plain Triton cannot compile it: {self._refusal}")

    def launch(self, grid: Any, values: Arguments) -> None:
        def run() -> None:
            import torch

            # The program may have set none, since a wheel's launcher finds scratch memory by itself.
            device = torch.device("cuda", self._gpu.ordinal)
            sys.modules["triton"].set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device=device))
            self._run(grid, values, warmup=False)

        contextvars.copy_context().run(run)

    def _run(self, grid: Any, values: Arguments, *, warmup: bool) -> Any:
        twin = self._twin
        is_gluon = self._twin.is_gluon()
        named = {
            name: _as_declared(self._declared.get(name), value, is_gluon)
            for name, value in values.items()
            if name[0] != APART
        }
        # A parameter with an option's name sets that option only if it is passed by keyword, so it goes as it came.
        count = 0
        for index, param in enumerate(twin.params):
            if values.get(APART + param.name, MISSING) is None:
                if param.has_default and named[param.name] is param.default:
                    del named[param.name]
                else:
                    count = index + 1
        rest = packs_rest(twin)
        by_position = twin.params[: twin.arg_names.index(rest) if rest else count]
        args = [*(named.pop(param.name, param.default) for param in by_position), *(named.pop(rest) if rest else ())]
        with on_device(self._gpu.ordinal), own_compiler.set():
            return own_run()(twin, *args, grid=grid, warmup=warmup, **named)

    def _create_binder(self) -> Any:
        binder = self._twin.create_binder()
        self._twin.compile = self._compile_for_nearest_arch
        return binder

    def _compile_for_nearest_arch(self, source: Any, target: Any, options: Constants) -> Any:
        for name, spec in self._declared.items():
            kind = spec.base if isinstance(spec, str) else None
            if kind in INTEGERS | FLOATS and kind != "u1" and source.signature[name] != "constexpr":
                source.signature[name] = kind
        # The others follow from the arch.
        given = {name: value for name, value in options.items() if name in self._options}
        for number in self._archs:
            replayed = number != self._archs[-1]  # the last is the GPU's own, and its errors are raised
            # The driver has shown that it takes the wheel's PTX version, and Triton's own may be too new for it.
            version = {"ptx_version": self._ptx_version} if replayed and number == self._archs[0] else {}
            arguments = source, type(target)("cuda", number, target.warp_size), given | version
            if replayed and not compiles_in_a_child(functools.partial(sys.modules["triton"].compile, *arguments)):
                continue
            compiled = sys.modules["triton"].compile(*arguments)
            if replayed:
                compiled.kernel = compiled.asm["ptx"].encode()
            try:
                self._load(compiled)
            except Exception:
                if not replayed:
                    raise
            else:
                break
        return compiled

    def _load(self, compiled: Any) -> None:
        with real_device():
            compiled._init_handles()


def compiles_in_a_child(compile: Callable[[], object]) -> bool:
    """LLVM aborts the process on an instruction that an old arch lacks. A child's result is in Triton's cache."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, none of which the child waits for
        child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        quiet = os.open(os.devnull, os.O_WRONLY)
        os.dup2(quiet, 1)
        os.dup2(quiet, 2)
        sys.stdout = sys.stderr = os.fdopen(quiet, "w")
        importlib.import_module("faulthandler").disable()
        resource = importlib.import_module("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_COMPILE_SECONDS)
        compile()
        os._exit(0)
    finally:
        os._exit(1)


def _as_declared(spec: Spec | None, value: Any, is_gluon: bool) -> Any:
    """`cache.kernel` takes an int for a float, and a descriptor that leaves its block shape to the config."""
    if isinstance(spec, list):
        return tuple(map(_as_declared, spec, value, [is_gluon] * len(spec)))
    if spec == "none":
        return None  # torch.compile passes a placeholder
    if not isinstance(spec, str):
        return value
    if spec.block and not value.block_shape:
        kind, fields = declared_descriptor(spec, is_gluon=is_gluon)
        return kind(value.base, list(value.shape), list(value.strides), padding=value.padding, **fields)
    return float(value) if spec in FLOATS else value


def _summary(error: BaseException) -> str:
    """Triton's errors quote the kernel's source, and end with the cause."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
