"""Tells the user how far a build is."""

import sys
import time
from collections import Counter
from typing import Literal

_SECONDS_BETWEEN_LINES = 10

# What the wheel leaves out is "skipped", unless it took a compile to learn that.
Ending = Literal["compiled", "cached", "skipped", "failed"]


class Progress:
    def __init__(self, total: int) -> None:
        self.total = total
        self.counts: Counter[Ending] = Counter()
        self._last_shown = time.monotonic()

    def advance(self, ending: Ending) -> None:
        counts = self.counts
        counts[ending] += 1
        left = self.total - counts.total()
        skipped = f"{counts['skipped']} skipped, " if counts["skipped"] else ""
        line = (
            f"{counts['compiled']} compiled, {counts['cached']} cached, {skipped}{counts['failed']} failed, {left} left"
        )
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="" if left else "\n", file=sys.stderr, flush=True)
        elif not left or time.monotonic() - self._last_shown > _SECONDS_BETWEEN_LINES:
            self._last_shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)
