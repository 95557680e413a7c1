"""Inside each process of a workload: keeps each tensor that the program looks at, or compares it with those kept."""

import functools
import itertools
import os
import random
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

import strata_kernels
from strata_build.workloads.hooks import append_row
from strata_build.workloads.verifying.cuda_code.own_builds import build
from strata_build.workloads.verifying.findings import RunFinding
from strata_kernels import Cache, StrataError, UnsupportedError
from strata_kernels.activation.compiler_log import SERVED, VARIABLE, LogReader
from strata_kernels.format.compiler_runs import key_of
from strata_kernels.format.entries import Library
from strata_kernels.format.manifest import Manifest
from strata_kernels.format.signature import Json
from strata_kernels.interop.patches import Patches
from strata_kernels.interop.thread_flags import ThreadFlag
from strata_kernels.runtime import libraries
from strata_kernels.runtime.discovery import Installed

FIRST, SECOND, WHEEL = ROLES = ("own", "own-again", "wheel")
_LOOKING = ("item", "tolist", "__repr__", "__format__", "__float__", "__int__", "__bool__")
_MOVING = ("cpu", "to")
_COMPARING = ("allclose", "isclose", "equal")
_MOST_RESULTS = 2000  # of one process, as is the next
_MOST_BYTES = 2**30


class _WithoutRecordedCode(Manifest):
    """The program then compiles that by itself."""

    has_compiler_runs = False

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.extensions = {loader: names for loader, names in self.extensions.items() if loader == "import"}


def install(cell_folder: str, folder: str, role: str, recipes: dict[str, Json]) -> None:
    watcher = _Watcher(Path(folder), role)
    patches = Patches()
    manifest = Manifest(cell_folder) if role == WHEEL else _WithoutRecordedCode(cell_folder)
    cache = Cache(manifest.project, installed=Installed(manifest.project, (manifest,), {}, None))
    if role == WHEEL:
        cache.observer = watcher
        libraries.takers.append(lambda name: watcher.log({"took": name}))
    else:
        patches.wrap(libraries, "prepare_library", functools.partial(_own_build, recipes, Path(folder, "builds")))
    random.seed(0)
    patches.after_import("numpy.random", lambda module: module.seed(0))
    patches.after_import("torch", lambda torch: watcher.watch(torch, patches))
    strata_kernels.provide(cache)
    strata_kernels.activate(manifest.project, on_miss="compile")


def _own_build(recipes: dict[str, Json], folder: Path, original: Any, selection: Any, library: Library) -> str:
    shipped: str = original(selection, library)  # which also loads the libraries that it needs
    name = library.name if library.loader else library.label
    return build(recipes[name], folder / f"{key_of(name)}.so") if name in recipes else shipped


class _Watcher:
    def __init__(self, folder: Path, role: str) -> None:
        self._folder = folder
        self._role = role
        self._is_inside = ThreadFlag()
        self._lock = threading.Lock()
        self._compiles: LogReader | None = None
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._name = ""
        self._count = 0
        self._bytes = 0
        self._is_past_limit = False

    def served(self, selection: Any, variant: Any, launcher: Any, function: Any) -> Any:
        return launcher

    def missed(self, error: StrataError) -> None:
        self.log(asdict(RunFinding("left out" if isinstance(error, UnsupportedError) else "missed", str(error))))

    def log(self, row: Json) -> None:
        append_row(str(self._folder / f"{os.getpid()}.jsonl"), row)

    def watch(self, torch: Any, patches: Patches) -> None:
        torch.manual_seed(0)
        for name in _LOOKING:
            patches.wrap(torch.Tensor, name, functools.partial(self._call, torch, 1, False))
        for name in _MOVING:
            patches.wrap(torch.Tensor, name, functools.partial(self._call, torch, 1, True))
        for owner, name in [*((torch, name) for name in _COMPARING), (torch.testing, "assert_close")]:
            patches.wrap(owner, name, functools.partial(self._call, torch, 2, False))

    def _call(self, torch: Any, count: int, moves: bool, original: Any, *args: Any, **kwargs: Any) -> Any:
        """The first `count` arguments are results. If the call `moves` one, it is so only on its way to the CPU."""
        if torch.compiler.is_compiling() or self._is_inside.is_set:
            return original(*args, **kwargs)
        with self._is_inside.set():
            result = original(*args, **kwargs)
            for tensor in (each for each in args[:count] if type(each) in (torch.Tensor, torch.nn.Parameter)):
                is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
                if is_dense and tensor.numel() and (not moves or (tensor.is_cuda and result.is_cpu)):
                    with self._lock:
                        self._saw(torch, tensor.detach())
            return result

    def _saw(self, torch: Any, tensor: Any) -> None:
        self._count += 1
        self._bytes += tensor.nbytes
        if self._count > _MOST_RESULTS or self._bytes > _MOST_BYTES:
            if self._role == WHEEL and not self._is_past_limit:
                self.log(asdict(RunFinding("skipped", "the workload's later results are past the limit")))
            self._is_past_limit = True
            return
        self._name = self._name or self._claim_name()
        tensor = tensor.resolve_conj().resolve_neg().cpu().clone(memory_format=torch.contiguous_format)
        first, second, _ = (self._folder / role / f"{self._name}-{self._count}.pt" for role in ROLES)
        if self._role != WHEEL:
            torch.save(tensor, first if self._role == FIRST else second)
            return
        from strata_build.workloads.verifying.cuda_code.judging import judge

        self._compiles = self._compiles or LogReader(os.environ.get(VARIABLE, ""))
        for name in (text for event, text in self._compiles.news() if event == SERVED):
            self.log({"took": name})
        own = [torch.load(path, weights_only=True) if path.exists() else None for path in (first, second)]
        self.log(asdict(judge(f"result {self._count}, at {_call_site()},", tensor, *own)))

    def _claim_name(self) -> str:
        """The same in each run: processes of one rank and script are counted as they give their first result."""
        kind = key_of(os.environ.get("RANK"), os.path.basename(sys.argv[0]))
        for number in itertools.count():
            try:
                (self._folder / self._role / f"{kind}-{number}").touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        return f"{kind}-{number}"


def _call_site() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("strata_", "torch.")):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
