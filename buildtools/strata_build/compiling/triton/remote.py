"""Runs Triton and ptxas on a Dask cluster. Each Dask worker drives the same locked compilers as a local build."""

import contextlib
import functools
import logging
import pickle
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strata_build.compiling.triton.jobs import LocalWorkers, TritonJob, TritonRunner
from strata_build.errors import BuildError, InputError
from strata_build.execution.lending import PACKAGES
from strata_build.execution.processes import Children, CompileError
from strata_build.store import Entry, digest, key_of
from strata_build.toolchains import CudaToolchain
from strata_kernels import __version__

_INSTALL = f'pip install "strata-kernels[build,dask]=={__version__}"'
_SECONDS_BETWEEN_LOOKS = 5
# Enough in flight to keep busy a cluster that grows during the build, and to hide the round trips.
_LEAST_IN_FLIGHT = 128
_IN_FLIGHT_PER_THREAD = 3

try:
    import distributed
except ModuleNotFoundError:
    raise InputError(f"--scheduler needs Dask. Run: {_INSTALL}") from None


@functools.cache
def _workers(time_limit: int) -> LocalWorkers:
    """They end with the Dask worker, however it dies: each stops when its input closes."""
    return LocalWorkers(Children(time_limit))


def _compiler_identity() -> str:
    """What a worker must share with the build: another release's output must not be stored under our keys."""
    code = [Path(__file__).with_name(f"{name}.py") for name in ("worker", "jobs")]
    locks = sorted((PACKAGES["strata_matrix"] / "locks").glob("*.json"))
    return key_of(__version__, [digest(path.read_bytes()) for path in (*code, *locks)])


_IDENTITY = _compiler_identity()


def run_on_worker(identity: str, time_limit: int, step: str, arguments: bytes) -> Entry:
    if identity != _IDENTITY:
        raise BuildError(f"a worker has another build of strata-kernels ({__version__}) than this machine")
    entry: Entry = getattr(_workers(time_limit), step)(*pickle.loads(arguments))
    return entry


class Cluster:
    """A TritonRunner. Dask gives the jobs of a worker that dies to the others."""

    def __init__(self, client: Any, address: str, time_limit: int, local: TritonRunner) -> None:
        self._client, self._address, self._time_limit, self._local = client, address, time_limit, local
        self._last_staffed = time.monotonic()

    @property
    def threads(self) -> int:
        return sum(self._client.nthreads().values())

    @property
    def jobs_in_flight(self) -> int:
        return max(_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_THREAD * self.threads)

    def run(self, job: TritonJob) -> Entry:
        return self._submit("run", job)

    def assemble(self, ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain) -> Entry:
        if toolchain.own_home:  # the user's own CUDA is on this machine alone
            return self._local.assemble(ptx, target, flags, toolchain)
        return self._submit("assemble", ptx, target, flags, toolchain)

    def _submit(self, step: str, *arguments: object) -> Entry:
        # Packed, because Dask would search a nested value for tasks.
        task = _IDENTITY, self._time_limit, step, pickle.dumps(arguments)
        try:
            return self._wait(self._client.submit(run_on_worker, *task, key=f"strata-{step}-{uuid.uuid4().hex}"))
        except CompileError:
            raise
        except distributed.KilledWorker:
            raise CompileError(
                "each worker that took it died, most likely for want of memory. Give the workers fewer threads"
            ) from None
        except Exception as error:
            cause = str(error) if isinstance(error, BuildError) else f"{type(error).__name__}: {error}"
            raise BuildError(
                f"The cluster at {self._address} failed: {cause.strip().rstrip('.')[-600:]}.\nIts scheduler and "
                f"workers must be running, each with: {_INSTALL}\nThe work that was finished is kept."
            ) from error

    def _wait(self, future: Any) -> Entry:
        while True:
            try:
                entry: Entry = future.result(timeout=min(_SECONDS_BETWEEN_LOOKS, self._time_limit))
            except TimeoutError:
                self._check_staffed()
            else:
                self._last_staffed = time.monotonic()
                return entry

    def _check_staffed(self) -> None:
        """Dask would wait for a worker for ever. While results arrive, the scheduler need not be asked."""
        silent = time.monotonic() - self._last_staffed
        if silent < min(_SECONDS_BETWEEN_LOOKS, self._time_limit):
            return
        if self.threads:
            self._last_staffed = time.monotonic()
        elif silent > self._time_limit:
            raise BuildError(f"it has had no worker for {self._time_limit} s")


@contextlib.contextmanager
def connect(address: str, time_limit: int, local: TritonRunner) -> Iterator[Cluster]:
    """Leaving the block cancels the jobs that still wait. TLS and timeouts come from Dask's own configuration."""
    # Dask would log a traceback for each failure that we go on to explain.
    for logger in ("distributed", "distributed.client"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    try:
        client = distributed.Client(address, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(f"--scheduler {address}: {error}. Write it as tcp://HOST:8786.") from None
    except (OSError, RuntimeError) as error:
        raise BuildError(
            f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`, or leave out "
            "--scheduler to build on this machine."
        ) from None
    with contextlib.closing(client):
        cluster = Cluster(client, address, time_limit, local)
        threads = cluster.threads
        print(f"Triton jobs go to {address}: {threads or 'waiting for'} worker threads", file=sys.stderr)
        yield cluster
