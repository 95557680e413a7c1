"""Answers the CUDA driver's calls with a simulated card. native/libcuda.cpp is what programs link against."""

import _thread
import contextlib
import ctypes
import threading
import traceback
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from strata_build.errors import BuildError
from strata_build.simulator import compiling
from strata_build.simulator.errors import FaultError, RefusedLaunchError, UnknownPtxError
from strata_build.simulator.faults import FaultReport
from strata_build.simulator.gpu import DRIVER_VERSION, Gpu, LoadedModule
from strata_build.simulator.programs import Program
from strata_kernels import _launcher
from strata_kernels.errors import ExplainedError
from strata_kernels.interop.card_figures import figures_of
from strata_kernels.runtime import driver
from strata_matrix import ARCHS

# CUresult
_INVALID_VALUE = 1
_NOT_FOUND = 500
_LAUNCH_FAILED = 719
_NOT_SUPPORTED = 801
# CUfunction_attribute and CUlaunchAttributeID
_MOST_THREADS = 0
_STATIC_SHARED = 1
_REGISTERS = 4
_MOST_DYNAMIC_SHARED = 8
_COOPERATIVE = 2
_CLUSTER_SIZES = 4

_SHARED_WITHOUT_OPT_IN = 48 * 1024
_GUESSED_REGISTERS = 32
# `verify` may need a newer card's code as its reference. The runtime and Triton hold all else to the card's own limit.
_REPORTED_SHARED = max(arch.shared_limit for arch in ARCHS)


@dataclass(frozen=True)
class Skipped:
    """A launch that was stopped, because it would take too long. What it writes is incomplete."""

    kernel: str
    grid: tuple[int, ...]
    seconds: float

    def __str__(self) -> str:
        return f"{self.kernel} with the grid {self.grid} would take {self.seconds:.0f} s or more"


@dataclass(frozen=True)
class RefusedKernel:
    reason: str

    def __str__(self) -> str:
        return f"{self.reason}."


Event = FaultReport | Skipped | RefusedKernel


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


_CALLS: dict[str, tuple[Any, ...]] = {
    "attribute": (c_int, POINTER(c_int)),
    "load": (c_char_p, POINTER(c_uint64)),
    "find": (c_uint64, c_char_p, POINTER(c_uint64)),
    "function_attribute": (c_uint64, c_int, POINTER(c_int)),
    "set_function_attribute": (c_uint64, c_int, c_int),
    "occupancy": (c_uint64, c_int, c_uint64, POINTER(c_int)),
    "launch": (POINTER(_Config), c_uint64, POINTER(c_void_p)),
}
_TYPES = {name: ctypes.CFUNCTYPE(c_int, *parameters) for name, parameters in _CALLS.items()}


class _Answers(ctypes.Structure):
    _fields_ = (("version", c_int), ("name", c_char_p), *_TYPES.items())


@dataclass
class _Function:
    program: Program
    most_dynamic_shared: int


class _ThreadState(threading.local):
    events: list[Event] | None = None
    locate: Callable[[FaultReport], FaultReport] | None = None


class Driver:
    """Only one can be installed in a process, and it stays."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.on_event: Callable[[Event], None] = lambda event: None
        self.on_launch: Callable[[str], None] = lambda kernel: None  # of one that ran to its end
        self._thread = _ThreadState()
        self._modules: list[LoadedModule] = []  # a handle is a position here, counted from 1
        self._functions: list[_Function] = []
        callbacks = [kind(self._as_callback(getattr(self, f"_{name}"))) for name, kind in _TYPES.items()]
        self._answers = _Answers(
            1000 * DRIVER_VERSION.major + 10 * DRIVER_VERSION.minor, gpu.card.name.encode(), *callbacks
        )

    def install(self) -> None:
        if _launcher.library_is_loaded(compiling.DRIVER):
            raise BuildError("A CUDA driver is already in this process, so the simulator cannot take its place.")
        compiling.driver().strata_answer_with(ctypes.byref(self._answers))
        driver.simulators.append(self)

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Event]]:
        """Within the block, what this thread's launches meet goes into the list, and to no listener."""
        before = self._thread.events
        events: list[Event] = []
        self._thread.events = events
        try:
            yield events
        finally:
            self._thread.events = before

    @contextlib.contextmanager
    def locating(self, locate: Callable[[FaultReport], FaultReport] | None) -> Iterator[None]:
        """`locate` adds the source lines to a fault in PTX that has none. It may launch."""
        before = self._thread.locate
        self._thread.locate = locate
        try:
            yield
        finally:
            self._thread.locate = before

    def _note(self, event: Event) -> None:
        (self.on_event if self._thread.events is None else self._thread.events.append)(event)

    def _located(self, report: FaultReport) -> FaultReport:
        if (locate := self._thread.locate) and not report.sites[0].source:
            with self.locating(None):
                return locate(report)
        return report

    def _as_callback(self, answer: Callable[..., int | None]) -> Callable[..., int]:
        """No exception can pass through the caller, which is C."""

        def callback(*arguments: Any) -> int:
            try:
                return answer(*arguments) or 0
            except RefusedLaunchError as error:
                return _fail(_INVALID_VALUE, error.cause)
            except KeyboardInterrupt:
                status = _fail(_LAUNCH_FAILED, "it was interrupted")
                _interrupt_later()
                return status
            except Exception as error:
                reason = str(error) if isinstance(error, ExplainedError) else traceback.format_exc()
                self._note(RefusedKernel(reason))
                return _fail(_NOT_SUPPORTED, reason)

        return callback

    def _attribute(self, which: int, value: Any) -> None:
        card = self.gpu.card
        figures = figures_of(card)
        answers = {  # by CUdevice_attribute
            1: 1024,
            8: _SHARED_WITHOUT_OPT_IN,
            10: 32,
            12: 65536,
            13: 1000 * figures.clock_mhz,
            16: card.sm_count,
            36: 1000 * figures.memory_mhz,
            37: figures.bus_bits,
            75: card.number // 10,
            76: card.number % 10,
            81: max(figures.shared_kib_per_sm << 10, _REPORTED_SHARED),
            97: _REPORTED_SHARED,
        }
        if which not in answers:
            raise RefusedLaunchError(f"the simulator does not know the device attribute {which}")
        value[0] = answers[which]

    def _load(self, image: bytes, module: Any) -> None:
        if b".target" not in image:
            raise UnknownPtxError("The simulator runs PTX, and was given machine code")
        self._modules.append(LoadedModule(image.decode(errors="replace")))
        module[0] = len(self._modules)

    def _find(self, module: int, name: bytes, function: Any) -> int | None:
        if not (program := self._modules[module - 1].kernel(name.decode())):
            return _fail(_NOT_FOUND, "the PTX has no such kernel")
        self._functions.append(_Function(program, _SHARED_WITHOUT_OPT_IN - program.static_shared))
        function[0] = len(self._functions)
        return None

    def _function_attribute(self, function: int, which: int, value: Any) -> None:
        program = self._functions[function - 1].program
        answers = {_MOST_THREADS: program.most_threads, _STATIC_SHARED: program.static_shared}
        value[0] = (answers | {_REGISTERS: _GUESSED_REGISTERS}).get(which, 0)

    def _set_function_attribute(self, function: int, which: int, value: int) -> None:
        if which == _MOST_DYNAMIC_SHARED:
            self._functions[function - 1].most_dynamic_shared = value

    def _occupancy(self, function: int, threads: int, shared: int, blocks: Any) -> None:
        blocks[0] = self.gpu.occupancy(threads, self._functions[function - 1].program.static_shared + shared)

    def _launch(self, given: Any, handle: int, pointers: Any) -> int | None:
        config = given[0]
        function = self._functions[handle - 1]
        program = function.program
        attributes = {each.id: each.value for each in config.attributes[: config.attribute_count]}
        if _CLUSTER_SIZES in attributes and attributes[_CLUSTER_SIZES][:3] != [1, 1, 1]:
            raise UnknownPtxError(f"The simulator cannot run {program.name}: it has clusters of blocks")
        if config.shared > function.most_dynamic_shared:
            limit = function.most_dynamic_shared
            raise RefusedLaunchError(f"it asks for {config.shared} bytes of shared memory, and was allowed {limit}")
        parameters = b""
        for number, parameter in enumerate(program.parameters):
            parameters = parameters.ljust(parameter.address, b"\0") + ctypes.string_at(pointers[number], parameter.size)
        is_cooperative = _COOPERATIVE in attributes and bool(attributes[_COOPERATIVE][0])
        sizes = config.grid, config.block, config.shared
        try:
            seconds = self.gpu.launch(program, *sizes, parameters, is_cooperative=is_cooperative)
        except FaultError as error:
            self._note(report := self._located(error.report))
            return _fail(_LAUNCH_FAILED, f"the simulator found a fault in {report}\n ")
        if seconds:
            self._note(Skipped(program.name, tuple(config.grid), seconds))
        elif self._thread.events is None:
            self.on_launch(program.name)
        return None


def _fail(status: int, reason: str) -> int:
    compiling.driver().strata_explain(reason.encode())
    return status


def _interrupt_later() -> None:
    """From a thread of its own, so that it is raised once the driver's call has returned."""
    _thread.start_new_thread(_thread.interrupt_main, ())
