"""Shares a program's cores among its compiles."""

import contextlib
import threading
from collections.abc import Iterator


class Slots:
    """A compile holds one while it has work of its own."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._changed = threading.Condition()

    def take(self, *, waits: bool = True) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._free > 0, None if waits else 0):
                return False
            self._free -= 1
            return True

    def give_back(self) -> None:
        with self._changed:
            self._free += 1
            self._changed.notify()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give_back()

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """The holder gets it back at once, even if that is one too many.

        It may hold a lock of the cache, and all slots may have gone to compiles that wait for another process, which
        in turn waits for that lock.
        """
        self.give_back()
        try:
            yield
        finally:
            with self._changed:
                self._free -= 1
