"""A flag that a block sets for its own thread alone."""

import contextlib
import threading
from collections.abc import Iterator


class ThreadFlag(threading.local):
    is_set = False

    @contextlib.contextmanager
    def set(self) -> Iterator[None]:
        """Blocks may nest."""
        before = self.is_set
        self.is_set = True
        try:
            yield
        finally:
            self.is_set = before
