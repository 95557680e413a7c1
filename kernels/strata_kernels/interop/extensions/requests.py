"""Takes the calls with which torch and TVM-FFI compile an extension as a program starts."""

import functools
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from strata_kernels.format.signature import Arguments
from strata_kernels.interop.patches import Patches
from strata_kernels.interop.toolkit import own_compilers
from strata_matrix.tuples import NamedTuple

MODULES = {"torch": "torch.utils.cpp_extension", "tvm-ffi": "tvm_ffi.cpp.extension"}


class LoadRequest(NamedTuple):
    """One call of `load` or `load_inline`."""

    loader: str
    function: Any  # as it was before we took its calls
    arguments: Arguments  # all of them, by name

    @property
    def name(self) -> str:
        return str(self.arguments["name"])

    @property
    def is_inline(self) -> bool:
        return bool(self.function.__name__ == "load_inline")

    def listed(self, *names: str) -> list[str]:
        """These arguments as one list. Each may be left out, one string or several."""
        values = (self.arguments.get(name) or [] for name in names)
        return [str(each) for value in values for each in ([value] if isinstance(value, str | os.PathLike) else value)]

    @property
    def files(self) -> list[str]:
        return self.listed("sources", "cpp_files", "cuda_files")

    @property
    def uses_cuda(self) -> bool:
        is_said = self.arguments.get("with_cuda") or self.arguments.get("cuda_sources")
        return bool(is_said) or any(file.endswith((".cu", ".cuh")) for file in self.files)

    def lacking_tool(self) -> str | None:
        """A tool that compiling it as usual needs, and that this machine lacks."""
        with own_compilers():
            return self._lacking_tool()

    def _lacking_tool(self) -> str | None:
        homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
        nvcc = ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]
        tools = [["ninja"], [*(os.environ.get("CXX") or "c++").split()[:1]], *([nvcc] if self.uses_cuda else [])]
        if self.loader == "tvm-ffi":
            tools[0].append(os.path.join(os.path.dirname(sys.executable), "ninja"))
        return next((names[0] for names in tools if not any(map(shutil.which, names))), None)

    def compile(self) -> Any:
        with own_compilers():
            return self.function(**self.arguments)


def take_calls(patches: Patches, loader: str, answer: Callable[[LoadRequest], Any]) -> None:
    def take(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = inspect.signature(function).bind(*args, **kwargs)
        except TypeError:
            return function(*args, **kwargs)  # for its own error
        bound.apply_defaults()
        return answer(LoadRequest(loader, function, dict(bound.arguments)))

    def divert(module: Any) -> None:
        for function in (module.load, module.load_inline):
            _divert(patches, inspect.unwrap(function), take)

    patches.after_import(MODULES[loader], divert)


def copy_of(function: FunctionType, **replaced: Any) -> FunctionType:
    """The function as it is now, with other values for some of its globals."""
    names = function.__globals__ | replaced if replaced else function.__globals__
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _passing_on(*args: Any, _strata_answer: Any, **kwargs: Any) -> Any:
    return _strata_answer(*args, **kwargs)


def _divert(patches: Patches, function: FunctionType, take: Callable[..., Any]) -> None:
    """Changes the function itself, since a program may have imported it by name already."""
    original = copy_of(function)
    patches.set(function, "__signature__", inspect.signature(function))
    function.__code__ = _passing_on.__code__
    function.__kwdefaults__ = {"_strata_answer": functools.partial(take, original)}

    def restore() -> None:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__

    patches.on_undo(restore)
