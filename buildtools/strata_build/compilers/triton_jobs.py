"""The compiler driver's jobs, run by local workers and kept in the store."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Protocol

from strata_build.compilers.ptxas import assemble, stored_cubin
from strata_build.store import Entry, Store, digest, key_of
from strata_build.store.own_code import PACKAGES, code_hash
from strata_build.toolchains import CudaToolchain, cuda_toolchain
from strata_build.toolchains.tritons import Triton
from strata_kernels.format.entries import AppliedLowering
from strata_kernels.lowering.interface import (
    WORKER,
    BackEndJob,
    BackEndOutput,
    Cubin,
    LoweredPtx,
    Releases,
)
from strata_kernels.lowering.model import Task
from strata_kernels.lowering.table import lower_ptx
from strata_kernels.processes.children import Children
from strata_kernels.processes.job_servers import JobServer, ServerPool
from strata_matrix import BUILD_PLATFORM, Cell


class TritonRunner(Protocol):
    def run(self, triton: Triton, job: BackEndJob) -> Entry:
        """The back end's output, or an entry whose facts say "refused" or hold an "error" that would happen again.

        Raises CompileError for a failure that might not: the time limit, or too little memory.
        """

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        """The cubin with ptxas's figures. It fails as `run` does."""


class StoredCompilers:
    """The driver's `Compilers` in a build, for one cell and Triton."""

    def __init__(self, triton: Triton, cell: Cell, store: Store, runner: TritonRunner) -> None:
        self.triton = triton
        self.older = Triton.locked(cell.arch.matmul_triton, BUILD_PLATFORM) if cell.arch.matmul_triton else None
        self._cuda = cuda_toolchain(cell)
        self._store = store
        self._runner = runner
        older = self.older.version if self.older else None
        self.releases = Releases(triton.version, older, self._cuda.version, self._cuda.ptxas_release)

    def run_back_end(self, job: BackEndJob, *, older: bool) -> BackEndOutput:
        triton = self.older if older and self.older else self.triton
        key = key_of("ptx", code_hash(WORKER), triton.fingerprint, vars(replace(job, ir=digest(job.ir.encode()))))
        entry = self._store.produce(key, lambda: self._runner.run(triton, job))
        return BackEndOutput.from_answer(entry.facts | {"code": entry.data.decode()})

    def lower_ptx(self, ptx: str, lowerings: Sequence[str], task: Task) -> LoweredPtx:
        """It is stored, or a rebuild would be mostly this."""

        def make() -> Entry:
            text, applied, opcodes = lower_ptx(ptx, lowerings, task)
            return Entry({"lowerings": applied, "opcodes": opcodes}, text.encode() if applied else b"")

        entry = self._store.produce(key_of("lowered", digest(ptx.encode()), lowerings, task), make)
        applied = list(map(AppliedLowering._make, entry.facts["lowerings"]))
        return LoweredPtx(entry.data.decode() or ptx, applied, entry.facts["opcodes"])

    def assemble(self, ptx: str, target: str, flags: list[str]) -> Cubin:
        return stored_cubin(ptx, target, flags, self._cuda, self._store, self._runner.assemble)


class LocalWorkers:
    """Keeps a worker for each thread and Triton, since importing Triton costs as much as a small compile."""

    def __init__(self, children: Children) -> None:
        self._children = children
        self._pools: dict[Triton, ServerPool] = {}

    def run(self, triton: Triton, job: BackEndJob) -> Entry:
        pool = self._pools.setdefault(triton, ServerPool(lambda: self._start(triton)))
        answer = pool.run({"job": asdict(job)})
        code = answer.pop("code", "")
        return Entry(answer, code.encode())

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        return assemble(ptx, target, flags, toolchain, self._children)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.close()

    def _start(self, triton: Triton) -> JobServer:
        python, env = triton.start()
        return JobServer(f"Triton {triton.release}", python, WORKER, PACKAGES, env, self._children)
