"""What `_launcher.unchanged` checks before each launch: that `scope.get(name, MISSING)` is still `value`."""

import copy
from collections.abc import Callable
from types import CellType
from typing import Any

from strata_kernels.format.signature import MISSING

Watched = tuple[Any, str, Any]  # scope, name, value


class _Scope:
    """For what lives in no dict."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def get(self, name: str, default: Any) -> Any:
        try:
            return self._read()
        except Exception:  # an empty cell, or contents that cannot be compared
            return default


def watch_cell(cell: CellType, name: str) -> Watched:
    scope = _Scope(lambda: cell.cell_contents)
    return scope, name, scope.get(name, MISSING)


def watch_contents(value: Any) -> Watched:
    """For what can change in place. Triton, too, keeps a deep copy and compares with it."""
    before = _Scope(lambda: copy.deepcopy(value)).get("", MISSING)
    scope = _Scope(lambda: bool(value == before))
    return scope, "", scope.get("", MISSING)
