"""The processes that hold the project, one for each arch and Triton. They describe its kernels, and give their IR."""

import functools
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strata_build.errors import BuildError
from strata_build.project import SHIPPED_PROJECT, Project
from strata_build.store import Entry, Store, digest, key_of
from strata_build.store.own_code import PACKAGES, code_hash
from strata_build.toolchains.tritons import FrontEndTriton, Triton, choose_triton
from strata_kernels.activation import on_import
from strata_kernels.format.kernel_ir import KernelIr
from strata_kernels.format.signature import Constants, Json, Signature, canonical
from strata_kernels.lowering.interface import RefusedError
from strata_kernels.processes.children import Children, CompileError
from strata_kernels.processes.job_servers import JobServer
from strata_kernels.runtime.driver import Device
from strata_matrix import BUILD_PLATFORM, Arch


@dataclass(frozen=True)
class Described:
    """A kernel as the project's process sees it on one arch."""

    pin: str | None
    triton: Triton
    identity: str
    unproved: str | None  # why the identity may not cover all that the front end reads
    has_dot: bool
    settings: dict[str, str]  # Triton's, as importing the project left them
    default_options: Constants
    function: str  # as the project names it
    reference: str  # where it is defined, which is how an activated launch finds it
    parameters: list[str]
    constexprs: list[str]
    annotated: list[str]
    defaults: Constants
    unread: list[str]
    made: str = "{}"  # the recipes of what cannot be imported by name, as JSON


Wanted = tuple[str, tuple[str, ...], str]  # a kernel, the functions and classes that are passed to it, and recipes
Descriptions = dict[Wanted, Described | str]  # or why it could not be found

_CHILD = f"{__package__}.front_end_child"
_REFERENCES = ("function", "class", "namedtuple", "dataclass", "enum")
_NOT_INHERITED = ("TRITON_INTERPRET", "STRATA_KERNELS_ACTIVATE", "STRATA_KERNELS_AS")
# Each may hold torch. Variants are built arch by arch, so one that is ended is seldom started again.
_MOST_ALIVE = 4


def wanted(function: str, *tables: dict[str, Any], made: dict[str, Any] | None = None) -> Wanted:
    """`tables` hold constants or specs by name."""
    return function, tuple(sorted(set(_references([list(table.values()) for table in tables])))), canonical(made or {})


def _references(encoded: Any) -> Iterator[str]:
    if isinstance(encoded, list):
        for item in encoded:
            yield from _references(item)
    elif isinstance(encoded, dict):
        for key, item in encoded.items():
            if key in _REFERENCES and isinstance(item, str):
                yield item.rpartition(".")[0] if key == "enum" else item
            elif key != "layout":
                yield from _references(list(item.values()) if key == "fields" and isinstance(item, dict) else item)


@dataclass
class _Holder:
    arch: Arch
    pin: str | None
    triton: FrontEndTriton
    kernels: list[Wanted]
    answers: list[Json] | None = None
    server: JobServer | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class FrontEnds:
    """IR is made on demand, since most of an autotuner's configs are never compiled. Any thread may ask."""

    def __init__(self, project: Project, store: Store, children: Children) -> None:
        self._project = project
        self._store = store
        self._children = children
        self._holders: dict[tuple[Arch, str | None], _Holder] = {}
        self._alive: list[_Holder] = []
        self._folder = tempfile.TemporaryDirectory(prefix="strata-")  # what an import writes stays out of the project

    def describe(self, arch: Arch, pin: str | None, kernels: Iterable[Wanted]) -> Descriptions:
        """Once for each arch and pin, with every kernel that `ir` will be asked for."""
        if not (listed := sorted(set(kernels))):
            return {}
        is_ours = self._project.folder == SHIPPED_PROJECT
        triton = choose_triton(pin, BUILD_PLATFORM, use_environment=not is_ours)
        holder = self._holders[arch, pin] = _Holder(arch, pin, triton, listed)

        def make() -> Entry:
            with holder.lock:
                self._start(holder)
            return Entry({"answers": holder.answers})

        # Anyone else's modules may read anything as they are imported. Ours read only themselves and the locked Triton.
        key = key_of(
            "kernels",
            code_hash(_CHILD),
            triton.fingerprint,
            is_ours and _shipped_sources(),
            Device.typical(arch),
            listed,
        )
        answers = holder.answers = (self._store.produce(key, make) if is_ours else make()).facts["answers"]
        return {
            kernel: answer.get("error") or Described(pin, triton.back_end, function=kernel[0], made=kernel[2], **answer)
            for kernel, answer in zip(listed, answers, strict=True)
        }

    def ir(
        self,
        arch: Arch,
        kernel: Described,
        signature: Signature,
        settings: dict[str, str] | None,
        constants: Constants,
        options: Constants,
    ) -> KernelIr:
        """Raises RefusedError, or CompileError as JobServer.run does."""
        holder = self._holders[arch, kernel.pin]
        job = _job(kernel, signature, settings, constants, options)

        def make() -> Entry:
            with holder.lock:
                return Entry(self._start(holder).run(job))

        meaning = holder.triton.fingerprint, arch.number, kernel.identity, kernel.default_options
        key = key_of("ir", code_hash(_CHILD), *meaning, job)
        answer = (make() if kernel.unproved else self._store.produce(key, make)).facts
        if "error" in answer:
            raise RefusedError(f"fails in {answer['error']}")
        return KernelIr.from_json(answer)

    def locate(
        self,
        arch: Arch,
        kernel: Described,
        signature: Signature,
        settings: dict[str, str] | None,
        constants: Constants,
        options: Constants,
        pattern: str,
    ) -> str:
        """As `Candidate.locate`. It is not stored, since a kernel may move in its file."""
        holder = self._holders[arch, kernel.pin]
        with holder.lock:
            answer = self._start(holder).run(
                _job(kernel, signature, settings, constants, options) | {"locate": pattern}
            )
        return str(answer.get("place", ""))

    def close(self) -> None:
        for holder in self._holders.values():
            if holder.server:
                holder.server.close()
        self._folder.cleanup()

    def _start(self, holder: _Holder) -> JobServer:
        """The caller holds the holder's lock."""
        if holder.server:
            return holder.server
        self._make_room()
        python, env = holder.triton.start()
        env = {name: value for name, value in env.items() if name not in _NOT_INHERITED}
        env |= {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": tempfile.gettempdir(), on_import.SWITCH: "0"}
        name = f"Triton {holder.triton.back_end.release}"
        server = holder.server = JobServer(
            name, [*python, "-B"], _CHILD, PACKAGES, env, self._children, self._folder.name
        )
        self._alive.append(holder)
        paths = [str(path) for path in (self._project.folder, *self._project.import_paths)]
        try:
            request = {"arch": holder.arch.number, "pin": holder.pin, "paths": paths, "kernels": holder.kernels}
            answers = server.exchange(request)["kernels"]
        except CompileError as error:
            raise BuildError(f"Importing the project for {holder.arch} failed: {error}") from None
        if holder.answers not in (None, answers):
            raise BuildError("The project's kernels changed while they were being built. Build again.")
        holder.answers = answers
        return server

    def _make_room(self) -> None:
        for other in self._alive[: max(0, len(self._alive) + 1 - _MOST_ALIVE)]:
            if other.lock.acquire(blocking=False):
                if other.server:
                    other.server.close()
                    other.server = None
                    self._alive.remove(other)
                other.lock.release()


def _job(
    kernel: Described, signature: Signature, settings: dict[str, str] | None, constants: Constants, options: Constants
) -> Json:
    return {
        "function": kernel.function,
        "made": kernel.made,
        "signature": signature,
        "constants": constants,
        "options": options,
        "settings": kernel.settings if settings is None else settings,
        "has_dot": kernel.has_dot,
    }


@functools.cache
def _shipped_sources() -> list[tuple[str, str]]:
    files = sorted(SHIPPED_PROJECT.rglob("*.py"))
    return [(str(path.relative_to(SHIPPED_PROJECT)), digest(path.read_bytes())) for path in files]
