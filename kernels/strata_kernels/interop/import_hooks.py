"""Runs a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    if module := sys.modules.get(name):
        callback(module)
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.callbacks.setdefault(name, []).append(callback)


class _Watcher:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for callback in self.callbacks.get(module.__name__, ()):
                    callback(module)
                # Kept until now, so that an import that one of them refused is refused again.
                self.callbacks.pop(module.__name__, None)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_WATCHER = _Watcher()
