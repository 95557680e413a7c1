"""Runs a function as a module is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_searches: set[tuple[object, str]] = set()  # those under way, which come back to the finder that began them


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    if module := sys.modules.get(name):
        callback(module)
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.callbacks.setdefault(name, []).append(callback)


def spec_that_calls(
    name: str,
    finder: object,
    *,
    before: Callable[[], object] | None = None,
    after: Callable[[ModuleType], object] | None = None,
) -> ModuleSpec | None:
    """For a finder: the spec that the others give, with calls around the running of its module."""
    if (finder, name) in _searches:
        return None
    _searches.add((finder, name))
    try:
        spec = importlib.util.find_spec(name)
    finally:
        _searches.discard((finder, name))
    if spec and spec.loader:
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            is_ours = module.__name__ == name  # a loader may serve other modules too
            if before and is_ours:
                before()
            execute(module)
            if after and is_ours:
                after(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
    elif spec and before:
        before()  # a namespace package has nothing to run
    return spec


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return spec_that_calls(name, self, after=self._call_back) if name in self.callbacks else None

    def _call_back(self, module: ModuleType) -> None:
        for callback in self.callbacks.get(module.__name__, ()):
            callback(module)
        # Kept until now, so that an import that one of them refused is refused again.
        self.callbacks.pop(module.__name__, None)


_WATCHER = _Watcher()
