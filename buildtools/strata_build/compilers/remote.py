"""Runs Triton, ptxas and nvcc on a Dask cluster. Each Dask worker drives the same locked compilers as a local build."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import replace

from strata_build.compilers.source_jobs import CompileJob, LocalCompiler, SourceCompiler
from strata_build.compilers.triton_jobs import LocalWorkers, TritonRunner
from strata_build.errors import BuildError
from strata_build.execution.cluster import Cluster
from strata_build.store import Entry, Store, digest, key_of
from strata_build.store.folders import store_folder
from strata_build.store.own_code import PACKAGES, code_hash
from strata_build.toolchains import CudaToolchain
from strata_build.toolchains.tritons import Triton
from strata_kernels import __version__
from strata_kernels.lowering.interface import WORKER, BackEndJob
from strata_kernels.processes.children import Children

# What a worker must share with the build: another release's output must not be stored under our keys.
_FINGERPRINT = key_of(
    code_hash(__name__),
    code_hash(WORKER),
    [digest(path.read_bytes()) for path in sorted(PACKAGES["strata_matrix"].glob("locks/*.json"))],
)


@functools.cache
def _steps(time_limit: int) -> dict[str, Callable[..., Entry]]:
    """Triton's workers end with the Dask worker, however it dies: each stops when its input closes."""
    children = Children(time_limit)
    triton = LocalWorkers(children)
    cuda = LocalCompiler(Store(store_folder()), children)
    return {"run": triton.run, "assemble": triton.assemble, "compile": cuda.compile}


def run_on_worker(fingerprint: str, time_limit: int, step: str, arguments: bytes) -> Entry:
    if fingerprint != _FINGERPRINT:
        raise BuildError(f"a worker has another build of strata-kernels ({__version__}) than this machine")
    return _steps(time_limit)[step](*pickle.loads(arguments))


class RemoteWorkers:
    """A TritonRunner and a SourceCompiler."""

    def __init__(self, cluster: Cluster, time_limit: int, local: TritonRunner, cuda: SourceCompiler) -> None:
        self._cluster = cluster
        self._time_limit = time_limit
        self._local = local
        self._cuda = cuda

    def compile(self, job: CompileJob) -> Entry:
        return self._cuda.compile(job) if job.is_local else self._submit("compile", job)

    def run(self, triton: Triton, job: BackEndJob) -> Entry:
        if not triton.is_locked:  # it is on this machine alone
            return self._local.run(triton, job)
        return self._submit("run", replace(triton, own_folder=None), job)

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        if toolchain.own_home:  # the user's own CUDA is on this machine alone
            return self._local.assemble(ptx, target, flags, toolchain)
        return self._submit("assemble", ptx, target, flags, toolchain)

    def _submit(self, step: str, *arguments: object) -> Entry:
        # Packed, because Dask would search a nested value for tasks.
        return self._cluster.call(step, run_on_worker, _FINGERPRINT, self._time_limit, step, pickle.dumps(arguments))
