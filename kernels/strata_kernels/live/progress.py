"""Waits for compiles, and says so if that takes long."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

_SECONDS_TO_FIRST_LINE = 4
_SECONDS_BETWEEN_LINES = 10
_log = logging.getLogger(__name__)  # with no handler, Python prints a warning on stderr, which a notebook shows too


def wait_for(futures: Sequence[Future[Any]], what: str) -> None:
    start = time.monotonic()
    patience = _SECONDS_TO_FIRST_LINE
    while left := wait(futures, patience).not_done:
        count = f", {len(left)} of {len(futures)} configs left" if len(futures) > 1 else ""
        _log.warning("strata-kernels: compiling %s (%.0f s%s)", what, time.monotonic() - start, count)
        patience = _SECONDS_BETWEEN_LINES
