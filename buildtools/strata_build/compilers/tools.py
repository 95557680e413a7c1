"""What every step of one build shares."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from strata_build.compilers.source_jobs import LocalCompiler, SourceCompiler
from strata_build.compilers.triton_jobs import LocalWorkers, TritonRunner
from strata_build.store import Store
from strata_build.store.folders import store_folder
from strata_kernels.format.sources import SourceReader
from strata_kernels.processes.children import DEFAULT_TIME_LIMIT, Children


@dataclass(frozen=True)
class Tools:
    store: Store
    children: Children
    triton: TritonRunner
    cuda: SourceCompiler
    reader: SourceReader = field(default_factory=SourceReader)


@contextlib.contextmanager
def local_tools(time_limit: int = DEFAULT_TIME_LIMIT, jobs: int | None = None) -> Iterator[Tools]:
    """No child process outlives the block."""
    children = Children(time_limit, jobs)
    workers = LocalWorkers(children)
    store = Store(store_folder())
    try:
        yield Tools(store, children, workers, LocalCompiler(store, children, jobs))
    finally:
        children.stop()
        workers.close()
