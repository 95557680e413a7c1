"""Runs Triton jobs on a Dask cluster. Each Dask worker drives the same locked compilers as a local build."""

import contextlib
import functools
import json
import logging
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

from strata_build.compiling.triton_jobs import LocalWorkers, TritonJob
from strata_build.errors import BuildError, InputError
from strata_build.processes import Children, CompileError
from strata_build.store import Entry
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


def compile_on_worker(job_json: str, key: str, time_limit: int) -> Entry:
    job = TritonJob(**json.loads(job_json))
    # The key covers our worker script and the locked Triton. Another release's output must not be stored under it.
    if job.key != key:
        raise BuildError(f"A worker has another build of strata-kernels ({__version__}) than this machine")
    return _workers(time_limit).run(job)


class Cluster:
    """A TritonRunner. Dask gives the jobs of a worker that dies to the others."""

    def __init__(self, client: Any, address: str, time_limit: int) -> None:
        self._client, self._address, self._time_limit = client, address, time_limit

    @property
    def threads(self) -> int:
        return sum(self._client.nthreads().values())

    @property
    def jobs_in_flight(self) -> int:
        return max(_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_THREAD * self.threads)

    def run(self, job: TritonJob) -> Entry:
        try:
            # As text, because Dask would search a nested value for tasks.
            arguments = json.dumps(vars(job)), job.key, self._time_limit
            return self._wait(self._client.submit(compile_on_worker, *arguments, key=f"triton-{uuid.uuid4().hex}"))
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
        last_staffed = time.monotonic()
        while True:
            try:
                entry: Entry = future.result(timeout=min(_SECONDS_BETWEEN_LOOKS, self._time_limit))
                return entry
            except TimeoutError:
                if self.threads:
                    last_staffed = time.monotonic()
                elif time.monotonic() - last_staffed > self._time_limit:
                    raise BuildError(f"it has had no worker for {self._time_limit} s") from None


@contextlib.contextmanager
def connect(address: str, time_limit: int) -> Iterator[Cluster]:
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
        cluster = Cluster(client, address, time_limit)
        threads = cluster.threads
        print(f"Triton jobs go to {address}: {threads or 'waiting for'} worker threads", file=sys.stderr)
        yield cluster
