"""The recorder, inside each process of a workload."""

import contextlib
import functools
import os
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_kernels.errors import DriverError
from strata_kernels.format.entries import OPTIONS, options_in
from strata_kernels.format.recording import InductorNote, Launch, Line, RecordingWriter
from strata_kernels.format.signature import Arguments, NotAValueError, reference_to, triton_kind
from strata_kernels.interop.device_queries import answer_as, real_device
from strata_kernels.interop.extensions.requests import MODULES, LoadRequest, take_calls
from strata_kernels.interop.extensions.stand_ins import StandInFinder, StandInModule, define_ops
from strata_kernels.interop.fake_gpu import nvml
from strata_kernels.interop.fake_gpu.errors import explain_crashes
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.inductor.hooks import (
    InductorHooks,
    for_real_gpu,
    has_cpu_kernels,
    keep_our_driver,
    torch_release,
)
from strata_kernels.interop.triton.autotuners import first_that_fits, look_at_config, note_as_tuned, pruned_configs
from strata_kernels.interop.triton.capture import describe_autotuned, describe_launch
from strata_kernels.interop.triton.compiles import take_compiles
from strata_kernels.interop.triton.launches import Interceptor, bind, diverted, run_config, unwrap
from strata_kernels.runtime import driver
from strata_kernels.runtime.driver import Device
from strata_kernels.runtime.overrides import follow_grid

if TYPE_CHECKING:
    from strata_kernels.live.images import Live

LAUNCHES = "launches.jsonl"
REFUSALS = "refusals.txt"
WARNINGS = "warnings.txt"
NOTES = "notes"  # a folder, on what runs of the compiler have made
READ_SM_COUNT = "read-sm-count"
_NOT_RUN = (
    "The extension {} was neither compiled nor run. Each of its functions gave an uninitialised tensor like its first "
    "one, and raised nothing."
)
_NOT_LOADED = (
    "The libraries that the workload compiled were not run. Each of their functions gave an uninitialised tensor like "
    "its first one, and raised nothing."
)
_NOT_COMPUTED = "The simulator did not run {}, so its outputs are not computed: {}"


def install(
    folder: str,
    card: list[Any],
    on_gpu: bool,
    interprets: bool = False,
    project: str = "",
    declared: dict[str, list[str]] | None = None,
) -> None:
    """`declared` has the sources of each extension that the project's strata.toml declares."""
    recorder = _Recorder(folder, Device(*card), on_gpu, interprets)
    if not on_gpu:
        nvml.fakes_machine.append(None)
        explain_crashes()
        when_imported("torch", lambda torch: fake_cuda(torch, recorder.card))
    patches = answer_as(recorder.card, functools.cache(lambda: recorder.note(READ_SM_COUNT, "")))
    keep_our_driver(patches)
    inductor = _CompiledRecorder(recorder)
    inductor.take_kernels(patches)
    inductor.take_graphs(patches, recorder.card if on_gpu else None)
    if on_gpu:
        take_compiles(patches, _compile_live)
    elif interprets:
        _start_simulator(recorder)
        take_compiles(patches, _compile_for_simulator)
    recorder.install()
    for loader in MODULES:
        take_calls(patches, loader, functools.partial(_record_extension, recorder, Path(project)))
    if not on_gpu:
        patches.after_import(
            "tvm_ffi.module", lambda module: patches.wrap(module, "load_module", functools.partial(_load, recorder))
        )
    if declared and not on_gpu:
        sys.meta_path.insert(0, StandInFinder(declared, lambda name: recorder.note(WARNINGS, _NOT_RUN.format(name))))


def _load(recorder: "_Recorder", original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    """TVM-FFI's `load_module`. With no GPU, a library that the workload has just built of CUDA code cannot run."""
    from strata_kernels.interop.compilers.outputs import Notes

    if not Notes(os.path.join(recorder.folder, NOTES)).about(os.fspath(path)):
        return original(path, *args, **kwargs)
    recorder.note(WARNINGS, _NOT_LOADED)
    return StandInModule(Path(path).stem)


@functools.cache
def _live() -> "Live":
    from strata_kernels.live.images import Live

    return Live(None)


def _compile_live(source: Any, target: Any, options: Arguments) -> Any:
    """For the GPU that is there, which plain Triton may fail on."""
    from strata_kernels.live.direct import compile_source

    return compile_source(_live(), source, target, options)


def _start_simulator(recorder: "_Recorder") -> None:
    """Only results are wanted, so a card that it does not cover is stood in for by the nearest older one."""
    from strata_build.simulator.card import start_driver
    from strata_build.simulator.gpu import SIMULATED_ARCHS
    from strata_build.simulator.options import Options

    card = recorder.card
    arch = max(each for each in SIMULATED_ARCHS if each.number <= card.number)
    stand_in = card if arch.number == card.number else Device.typical(arch, card.sm_count)
    simulator = start_driver(stand_in, Options(checks=False))
    simulator.on_event = lambda event: recorder.note(WARNINGS, _NOT_COMPUTED.format("a launch", _first_line(event)))


def _compile_for_simulator(source: Any, target: Any, options: Arguments) -> Any:
    """Options that follow from the recorded card's arch are left to follow from the simulated one's."""
    return _compile_live(source, None, {name: options[name] for name in options.keys() & OPTIONS.keys()})


def _first_line(problem: object) -> str:
    return str(problem).strip().partition("\n")[0][:300]


def _record_extension(recorder: "_Recorder", project: Path, request: LoadRequest) -> Any:
    from strata_kernels.interop.extensions.calls import LoadCall
    from strata_kernels.interop.extensions.describing import describe_call, inline_sources

    recorder.record(f"The extension {request.name}", lambda: describe_call(LoadCall(request), project))
    lacking = request.lacking_tool()
    if not lacking and (recorder.on_gpu or not request.uses_cuda):
        with real_device():
            return request.compile()
    why = f" This machine has no {lacking}." if recorder.on_gpu else ""
    recorder.note(WARNINGS, _NOT_RUN.format(request.name) + why)
    with contextlib.suppress(NotAValueError):
        call = LoadCall(request)
        files = [os.fsdecode(file.data) for file in call.files(()).files[: len(call.reads)]]
        define_ops(request.name, [*files, *inline_sources(call).values()])
    return StandInModule(request.name) if request.arguments.get("is_python_module", True) else f"{request.name}.so"


def _call_site(kernel: Any, grid: Any, bound: Arguments) -> Callable[[Launch], Launch]:
    """What adds to a launch where it comes from, and the constants that its grid follows."""
    site = ""
    for frame, line in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__", "")
        is_own_autotuner = triton_kind(frame.f_locals.get("self"))
        if module.partition(".")[0] not in ("triton", "strata_kernels", "strata_build") and not is_own_autotuner:
            # A package that is loaded by path may be named after that path.
            folders = os.path.basename(frame.f_globals.get("__package__") or "").split(".")
            site = "/".join(filter(None, [*folders, f"{os.path.basename(frame.f_code.co_filename)}:{line}"]))
            break
    read = follow_grid(grid, bound)[1]
    followed = frozenset(param.name for param in kernel.params if param.is_constexpr and param.name in read)
    return lambda launch: replace(launch, site=site, grid=followed)


class _Recorder(Interceptor):
    def __init__(self, folder: str, card: Device, on_gpu: bool, interprets: bool) -> None:
        self.folder = folder
        self.card = card
        self.on_gpu = on_gpu
        self._interprets = interprets
        self._noted: set[str] = set()
        self._writer = RecordingWriter(os.path.join(folder, LAUNCHES))

    def note(self, file: str, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            with open(os.path.join(self.folder, file), "ab", buffering=0) as notes:
                notes.write(f"{text}\n".encode())

    def record(self, what: str, describe: Callable[[], Line]) -> None:
        try:
            self.append(describe())
        except NotAValueError as error:
            self.note(REFUSALS, f"{what} cannot be recorded: {error}.")

    def append(self, line: Line) -> None:
        self._writer.append(line, f"sm{self.card.number}")

    def launch(self, kernel: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        bound = bind(kernel, args, kwargs)
        self.record(reference_to(kernel), lambda: _call_site(kernel, grid, bound)(describe_launch(kernel, bound)))
        return self._run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    def autotune(self, tuner: Any, grid: Any, warmup: bool, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        kwargs = dict(kwargs, grid=grid, warmup=warmup)
        config, *_ = configs = pruned_configs(tuner, args, kwargs)
        with_site = look_at_config(tuner, config, args, kwargs, lambda kernel, bound: _call_site(kernel, grid, bound))
        self.record(reference_to(unwrap(tuner)), lambda: with_site(describe_autotuned(tuner, args, kwargs)))
        # A wheel holds the first config too, and benchmarking them all can take minutes.
        with diverted(self._run):
            if self.on_gpu:
                config = first_that_fits(tuner, configs, args, kwargs)
            if (self.on_gpu or self._interprets) and len(tuner.configs) > 1:
                note_as_tuned(tuner, config, configs, args, kwargs)
            tuner.best_config = config
            return run_config(tuner, config, args, kwargs)

    def _run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if self.on_gpu:
            is_own_card = driver.device(driver.device_ordinal()).number == self.card.number
            with contextlib.nullcontext() if is_own_card else real_device():
                return self.triton_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if not warmup:
            self.interpret(kernel, grid, args, kwargs)
        warning = (
            f"The workload reads the registers or shared memory of {reference_to(kernel)}. With no GPU those are "
            "placeholders, so record on a GPU if they decide a constexpr or a config."
        )
        return self.handle(kernel, kwargs, lambda: self.note(WARNINGS, warning))

    def handle(self, kernel: Any, given: Arguments, on_guess: Callable[[], None]) -> Any:
        from strata_kernels.interop.fake_gpu.handles import StandInHandle

        return StandInHandle(kernel, OPTIONS | options_in(given), functools.partial(self.interpret, kernel), on_guess)

    def interpret(self, kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: Arguments) -> None:
        if not self._interprets:
            return
        try:
            self.triton_launch(kernel, *args, grid=grid, warmup=False, **kwargs)
        except DriverError:
            pass  # the simulator has said why
        except Exception as error:
            self.note(WARNINGS, _NOT_COMPUTED.format(reference_to(kernel), _first_line(error)))


class _CompiledRecorder(InductorHooks):
    reads_own_cache = False

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def card(self) -> Device:
        return self._recorder.card

    def precompile(self, autotuner: Any, compile_as_usual: Callable[[], None]) -> None:
        from strata_kernels.interop.inductor.kernels import describe_kernel, launch_through

        recorder = self._recorder
        card = self.card()
        recorder.record(reference_to(autotuner.fn), lambda: describe_kernel(autotuner))
        self._keep("card", f"{card.name}/{card.sm_count}")
        if recorder.on_gpu:
            with for_real_gpu(autotuner):
                compile_as_usual()
        else:
            handle = recorder.handle(autotuner.fn, {}, lambda: None)
            autotuner.launchers = [launch_through(autotuner, autotuner.configs[0], handle)]

    def saw_unproved(self, reason: str) -> None:
        self._recorder.note(
            WARNINGS,
            f"A graph of torch.compile's is not recorded, because {reason}. Its kernels are, and Inductor will "
            "generate the code around them in each process.",
        )

    def saw_graph(self, key: str, compiled: Any) -> None:
        from strata_kernels.interop.inductor.entries import shippable

        if has_cpu_kernels(compiled):
            self._recorder.note(
                WARNINGS,
                "torch.compile generated C++ for tensors that are on the CPU. A wheel cannot hold that, so the program "
                "will still need a C++ compiler. Move those tensors to the GPU, or out of the compiled function.",
            )
            return
        try:
            self._keep("graph", key, *shippable(compiled))
        except NotAValueError as error:
            self.saw_unproved(str(error))

    def _keep(self, part: str, name: str, guards: str = "", entry: bytes = b"") -> None:
        self._recorder.append(InductorNote(part, name, guards, torch_release(), entry and zlib.compress(entry, 9)))
