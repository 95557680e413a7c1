"""Calls functions on a Dask cluster, and explains its failures."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from strata_build.errors import BuildError, InputError
from strata_build.store import Entry
from strata_kernels import __version__
from strata_kernels.errors import install_command
from strata_kernels.processes.children import CompileError

_INSTALL = install_command("strata-kernels", "build", "dask", version=__version__)
_SECONDS_BETWEEN_LOOKS = 5
# Enough in flight to keep busy a cluster that grows during the build, and to hide the round trips.
_LEAST_IN_FLIGHT = 128
_IN_FLIGHT_PER_THREAD = 3

try:
    import distributed
except ModuleNotFoundError:
    raise InputError("--scheduler needs Dask.", command=_INSTALL) from None


class Cluster:
    """Dask gives the jobs of a worker that dies to the others."""

    def __init__(self, client: Any, address: str, time_limit: int) -> None:
        self._client = client
        self._address = address
        self._time_limit = time_limit
        self._last_staffed = time.monotonic()

    @property
    def threads(self) -> int:
        return sum(self._client.nthreads().values())

    @property
    def jobs_in_flight(self) -> int:
        return max(_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_THREAD * self.threads)

    def call(self, name: str, function: Callable[..., Entry], *arguments: object) -> Entry:
        try:
            return self._wait(self._client.submit(function, *arguments, key=f"strata-{name}-{uuid.uuid4().hex}"))
        except CompileError:
            raise
        except distributed.KilledWorker:
            raise CompileError(
                "each worker that took it died, most likely for lack of memory. Give the workers fewer threads"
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
        yield Cluster(client, address, time_limit)
