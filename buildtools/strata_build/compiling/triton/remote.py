"""Runs Triton and ptxas on a Dask cluster. Each Dask worker drives the same locked compilers as a local build."""

import functools
import pickle

from strata_build.compiling.triton.jobs import WORKER, LocalWorkers, TritonJob, TritonRunner
from strata_build.errors import BuildError
from strata_build.execution.cluster import Cluster
from strata_build.execution.processes import Children
from strata_build.store import Entry, digest, key_of
from strata_build.store.own_code import PACKAGES, code_hash
from strata_build.toolchains import CudaToolchain
from strata_kernels import __version__

# What a worker must share with the build: another release's output must not be stored under our keys.
_IDENTITY = key_of(
    code_hash(__name__),
    code_hash(WORKER),
    [digest(path.read_bytes()) for path in sorted(PACKAGES["strata_matrix"].glob("locks/*.json"))],
)


@functools.cache
def _workers(time_limit: int) -> LocalWorkers:
    """They end with the Dask worker, however it dies: each stops when its input closes."""
    return LocalWorkers(Children(time_limit))


def run_on_worker(identity: str, time_limit: int, step: str, arguments: bytes) -> Entry:
    if identity != _IDENTITY:
        raise BuildError(f"a worker has another build of strata-kernels ({__version__}) than this machine")
    entry: Entry = getattr(_workers(time_limit), step)(*pickle.loads(arguments))
    return entry


class RemoteWorkers:
    """A TritonRunner."""

    def __init__(self, cluster: Cluster, time_limit: int, local: TritonRunner) -> None:
        self._cluster, self._time_limit, self._local = cluster, time_limit, local

    def run(self, job: TritonJob) -> Entry:
        if job.triton.own_folder:  # a Triton that no lock has is on this machine alone
            return self._local.run(job)
        return self._submit("run", job)

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        if toolchain.own_home:  # the user's own CUDA is on this machine alone
            return self._local.assemble(ptx, target, flags, toolchain)
        return self._submit("assemble", ptx, target, flags, toolchain)

    def _submit(self, step: str, *arguments: object) -> Entry:
        # Packed, because Dask would search a nested value for tasks.
        return self._cluster.call(step, run_on_worker, _IDENTITY, self._time_limit, step, pickle.dumps(arguments))
