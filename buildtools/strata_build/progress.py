"""Tells the user how far a build is."""

import sys
import time

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, total: int) -> None:
        self.total = total
        self.compiled = self.cached = self.failed = 0
        self._last_shown = time.monotonic()

    def advance(self, *, compiled: bool, failed: bool) -> None:
        if failed:
            self.failed += 1
        elif compiled:
            self.compiled += 1
        else:
            self.cached += 1
        left = self.total - self.compiled - self.cached - self.failed
        line = f"{self.compiled} compiled, {self.cached} cached, {self.failed} failed, {left} left"
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="" if left else "\n", file=sys.stderr, flush=True)
        elif not left or time.monotonic() - self._last_shown > _SECONDS_BETWEEN_LINES:
            self._last_shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)
