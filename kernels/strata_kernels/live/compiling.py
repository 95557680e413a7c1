"""Has the compiler driver make what the local cache lacks, several at once, and once among all processes."""

import atexit
import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from strata_kernels import __version__
from strata_kernels.errors import StrataError, log_detail
from strata_kernels.format.entries import APART, KernelEntry, LaunchOptions, label, show
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.format.manifest import FILE_NAME
from strata_kernels.format.manifest_writer import write_manifest
from strata_kernels.format.signature import Constants, reference_to
from strata_kernels.interop.device_queries import on_device
from strata_kernels.interop.triton.places import locate
from strata_kernels.live.compilers import compilers_for
from strata_kernels.live.entries import FOR_REPLAY, NEEDLESS, PROJECT, STAGES, Outcome, Refusal, outcome_in
from strata_kernels.live.helpers import Helpers
from strata_kernels.live.installation import Installation, volta_advice
from strata_kernels.live.wanted import Wanted
from strata_kernels.lowering.driver import Refused, compile_variant
from strata_kernels.lowering.images import BuiltImage
from strata_kernels.lowering.interface import Candidate, CompileRequest, RefusedError
from strata_kernels.processes.children import DEFAULT_TIME_LIMIT, Children, Knobs
from strata_kernels.processes.job_servers import NoServerError
from strata_kernels.processes.limits import machine_capacity
from strata_kernels.runtime import driver
from strata_kernels.runtime.kinds import TRITON
from strata_kernels.runtime.local_cache import LocalCache
from strata_matrix import Arch, Cell, arch_for

_KNOBS = Knobs(jobs="STRATA_KERNELS_JOBS", time_limit="STRATA_KERNELS_TIMEOUT")
_IDLE_SECONDS = 30
_LABELLED_CONSTANTS = 6
_LONGEST_LABELLED = 20  # characters. A Gluon layout takes hundreds


class Compiling:
    """Its threads only wait for helpers. They are daemons, so that Ctrl-C ends a program at once."""

    def __init__(self, cache: LocalCache, installation: Installation) -> None:
        self._cache = cache
        self._children = Children(_setting(_KNOBS.time_limit) or DEFAULT_TIME_LIMIT, knobs=_KNOBS)
        self.jobs = _setting(_KNOBS.jobs) or machine_capacity().jobs
        self.helpers = Helpers(installation, self._children, self.jobs)
        self._running: dict[tuple[str, bool], Future[Outcome]] = {}
        self._lock = threading.Lock()
        self._resting: threading.Timer | None = None
        atexit.register(self._stop, os.getpid())

    def start(
        self, key: str, wanted: Wanted, arch: Arch, without: str, is_needless: Callable[[], bool] | None
    ) -> "Future[Outcome]":
        """The future raises CompileError for a failure that is the machine's."""
        future: Future[Outcome] = Future()
        if known := self._known(key, has_rivals=bool(is_needless)):
            future.set_result(known)
            return future
        _ = wanted.ir  # in the caller's thread, whose error it is if this fails
        job = key, bool(is_needless)

        def make() -> Outcome:
            try:
                with self.helpers.slots.held():
                    return NEEDLESS if is_needless and is_needless() else self._make(key, wanted, arch, without, job[1])
            except NoServerError as error:
                self.helpers.say_once(
                    f"Triton compiles by itself, with none of the lowerings, since a helper failed: {error}"
                )
                return Refusal("needs a helper process", by_launcher=True)
            finally:
                self._finish(job)

        def work() -> None:
            try:
                future.set_result(make())
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            if self._running.setdefault(job, future) is future:
                threading.Thread(target=work, name="strata-kernels compile", daemon=True).start()
            return self._running[job]

    def rest_later(self) -> None:
        if self._resting:
            self._resting.cancel()
        self._resting = threading.Timer(_IDLE_SECONDS, self._rest)
        self._resting.daemon = True
        self._resting.start()

    def _rest(self) -> None:
        if not self._running:
            self.helpers.rest()

    def _stop(self, owner: int) -> None:
        if os.getpid() == owner:  # a fork inherits this call, but not the helpers
            self._children.stop()

    def _finish(self, job: tuple[str, bool]) -> None:
        with self._lock:
            del self._running[job]
            if not self._running:
                self.rest_later()

    def _known(self, key: str, *, has_rivals: bool) -> Outcome | None:
        entry = self._cache.get(key) or (self._cache.get(_if_hopeless(key)) if has_rivals else None)
        return outcome_in(entry) if entry else None

    def _make(self, key: str, wanted: Wanted, arch: Arch, without: str, has_rivals: bool) -> Outcome:
        with self._cache.making(key, self._children.time_limit):
            if known := self._known(key, has_rivals=has_rivals):
                return known
            if not (found := compilers_for(self.helpers, arch)):
                return Refusal(f"needs a ptxas that knows {arch} and suits this driver", by_launcher=True)
            cell, compilers = found
            real = arch_for(driver.device(wanted.device).number)
            if real and real != arch and (replaying := compilers_for(self.helpers, real)):
                compilers.replayed_on = replaying[1]
            request = request_for(wanted, cell, without, has_rivals=has_rivals)
            log_detail(__name__, "Compiling %s for %s, with %s", request.label, arch, wanted.options)
            result = compile_variant(request, compilers)
            if isinstance(result, Refused):
                return self._refuse(key, result.reasons[0][1])
            if compilers.lacked_older:
                self.helpers.say_once(f"fp16 products run without {arch}'s tensor cores. {volta_advice(arch)}")
            image = result.images[0]
            parts = _parts(wanted, cell, image)
            ptx = image.files[image.variant.ptx].decode()
            if cubin := compilers.assemble_for_replay(ptx, fuses=wanted.options.enable_fp_fusion):
                parts[FOR_REPLAY + hashlib.sha256(cubin).hexdigest()] = cubin
            return outcome_in(self._cache.put(key, parts))

    def _refuse(self, key: str, refused: RefusedError) -> Refusal:
        refusal = Refusal(refused.reason, refused.shared, refused.by_launcher, refused.is_hopeless)
        if not refused.by_compiler:  # a compiler that ran out of memory may fail in any way
            self._cache.put(_if_hopeless(key) if refused.is_hopeless else key, refusal.parts())
        return refusal


def request_for(wanted: Wanted, cell: Cell, without: str, *, has_rivals: bool = False) -> CompileRequest:
    kernel = wanted.kernel

    def front_end(constexprs: Constants, options: Constants) -> KernelIr:
        asked = LaunchOptions(**options)
        if asked == wanted.options:
            return wanted.ir
        try:
            return wanted.front_end(asked)
        except Exception as error:
            raise RefusedError(f"fails with other options: {error}") from None

    def find_line(pattern: str) -> str:
        with on_device(wanted.device):
            return locate(wanted.source(wanted.options), pattern)

    options = wanted.options._asdict().items()
    short = [item for item in wanted.constants.items() if len(show(item[1])) <= _LONGEST_LABELLED]
    candidate = Candidate(
        config={APART + name if name in kernel.arg_names else name: value for name, value in options},
        front_end=front_end,
        constexprs=list(wanted.constants),
        identity=wanted.identity.hash,
        unproved=wanted.unproved,
        without=without,
        locate=find_line,
    )
    return CompileRequest(
        cell=cell,
        kernel=reference_to(kernel),
        label=label(kernel.__name__, dict(short[:_LABELLED_CONSTANTS])),
        constants=wanted.constants,
        candidates=(candidate,),
        keeps_stages=True,
        has_rivals=has_rivals,
    )


def _parts(wanted: Wanted, cell: Cell, image: BuiltImage) -> dict[str, bytes]:
    name = image.variant.kernel
    constexprs = list(wanted.constants)
    kernel = KernelEntry(TRITON.name, name, name, wanted.kernel.arg_names, constexprs, constexprs, [], {}, None)
    manifest = write_manifest(PROJECT, __version__, cell, {"strata-kernels": __version__}, [kernel, image.variant])
    stages = {"source": image.ir.text} | image.stages
    return {FILE_NAME: manifest} | image.files | {STAGES + stage: text.encode() for stage, text in stages.items()}


def _if_hopeless(key: str) -> str:
    return f"hopeless-{key.partition('-')[2]}"


def _setting(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text)):
        raise StrataError(f"{name} is {text!r}. Give a whole number from 1, or unset it.")
    return int(text) if text else None
