"""Answers calls of torch's and TVM-FFI's `load` and `load_inline` from the active caches."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from strata_kernels.activation.active import Active
from strata_kernels.errors import CacheError, MissError, StrataError
from strata_kernels.format.entries import Library
from strata_kernels.format.signature import NotAValueError
from strata_kernels.format.sources import Sources
from strata_kernels.interop.device_queries import real_device
from strata_kernels.interop.extensions.calls import LoadCall
from strata_kernels.interop.extensions.hidden_headers import hidden_headers, standard_names
from strata_kernels.interop.extensions.requests import MODULES, LoadRequest, take_calls
from strata_kernels.interop.patches import Patches
from strata_kernels.runtime.cache import Cache
from strata_kernels.runtime.extensions.builds import Host, choose_build
from strata_kernels.runtime.extensions.loading import DeclaredFinder, load_module, select, unloadable
from strata_kernels.runtime.libraries import prepare_library

if TYPE_CHECKING:
    from strata_kernels.format.recording import ExtensionCall


class ExtensionServer:
    def __init__(self, active: Callable[[], Active], patches: Patches) -> None:
        self._active = active
        self._patches = patches
        self._taken = {"import"}
        self._finder = DeclaredFinder()
        sys.meta_path.append(self._finder)
        patches.on_undo(lambda: sys.meta_path.remove(self._finder))

    def add(self, cache: Cache) -> None:
        """A loader of which no wheel holds anything is left to work as usual."""
        held = [manifest.extensions for manifest in cache.installed.manifests]
        self._finder.projects |= {name: cache.installed.project for each in held for name in each.get("import", ())}
        for loader in MODULES.keys() & {loader for each in held for loader in each} - self._taken:
            self._taken.add(loader)
            take_calls(self._patches, loader, self._answer)

    def _answer(self, request: LoadRequest) -> Any:
        active = self._active()
        try:
            return _serve(request, active.caches)
        except (MissError, CacheError) as error:
            lacking = request.lacking_tool()
            loader = "torch" if request.loader == "torch" else "TVM-FFI"
            doing = None if lacking else f"{loader} is compiling an extension."
            is_strict = any(_holds(cache, request) for cache in active.strict)
            if not active.miss(error, lambda: _describe(request, active), None, doing, is_strict=is_strict):
                raise
            if lacking:
                cause = f"{error.cause} It cannot be compiled here instead, since this machine has no {lacking}."
                raise type(error)(cause, command=error.command) from None
        with real_device():
            return request.compile()


def _describe(request: LoadRequest, active: Active) -> "ExtensionCall":
    from strata_kernels.interop.extensions.describing import describe_call, project_of

    return describe_call(LoadCall(request), project_of(active.recording or ""))


def _holds(cache: Cache, request: LoadRequest) -> bool:
    return any(request.name in each.extensions.get(request.loader, ()) for each in cache.installed.manifests)


def _serve(request: LoadRequest, caches: tuple[Cache, ...]) -> Any:
    try:
        call = LoadCall(request)
    except NotAValueError as error:
        raise MissError(f"No wheel can hold the extension {request.name}: {error}.") from None
    errors: list[StrataError] = []
    for cache in caches:
        if _holds(cache, request):
            try:
                return _serve_from(cache, call)
            except (MissError, CacheError) as error:
                errors.append(error)
    projects = " or ".join(cache.installed.project for cache in caches)
    raise (
        errors[0]
        if errors
        else MissError(f"The extension {request.name} is not in {projects}. Record it, and build again.")
    )


def _serve_from(cache: Cache, call: LoadCall) -> Any:
    request = call.request
    selection = select(cache)
    manifest = selection.manifest
    wheel = f"the {manifest.cell} wheel of {manifest.project} {manifest.version}"
    if not (called := [each for each in manifest.libraries(request.name) if each.call in call.keys]):
        raise MissError(
            f"{request.name} is loaded with other flags, files or inline sources than {wheel} was built with.",
            command=f"strata-build record --arch {manifest.cell.arch} --out launches.jsonl -- python WORKLOAD",
        )
    try:
        found = {names: call.files(names) for names in {tuple(each.names) for each in called}}
    except OSError as error:
        raise MissError(
            f"The sources of {request.name} cannot be read, to check them against {wheel}: {error}."
        ) from None
    if not (builds := [each for each in called if each.left_out or each.sources == found[tuple(each.names)].sha256]):
        difference = _difference(called[0], found[tuple(called[0].names)])
        raise MissError(
            f"{request.name} was edited since {wheel} was built: {difference}.",
            command=f"strata-build wheel . --arch {manifest.cell.arch}",
        )
    build = choose_build(selection, builds, Host.of_process())
    system = build.system or standard_names(call.include_folders)
    if hidden := next(hidden_headers(call.links, found[tuple(build.names)], build.names, system), None):
        raise MissError(
            f"{request.name} would now be compiled with {hidden}, which hides a header that {wheel} was built with. "
            "Remove that file, or put it in one of the project's include folders and build again."
        )
    path = prepare_library(selection, build)
    try:
        return _load(request, path)
    except (ImportError, OSError) as error:
        raise unloadable(
            request.name, selection, error.__cause__ if isinstance(error.__cause__, OSError) else error
        ) from None


def _difference(build: Library, now: Sources) -> str:
    before = {(name, digest) for name, digest in build.digests}
    after = set(now.digests())
    names = sorted({name for name, _ in before ^ after})
    return f"see {', '.join(names[:5])}" if names else "one of its headers is found in another folder"


def _load(request: LoadRequest, path: str) -> Any:
    """Gives what the loader itself would."""
    if request.loader == "tvm-ffi":
        options = {name: value for name, value in request.arguments.items() if name == "keep_module_alive"}
        return sys.modules["tvm_ffi"].load_module(path, **options)
    if request.arguments["is_python_module"]:
        return load_module(request.name, path)
    sys.modules["torch"].ops.load_library(path)
    return path
