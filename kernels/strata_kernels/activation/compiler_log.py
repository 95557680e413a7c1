"""The file in which stand-ins for the compiler tell the activated process of each hit and miss."""

import contextlib
import json
import os

VARIABLE = "STRATA_KERNELS_COMPILER_LOG"
SERVED = "served"
MISSED = "missed"
LEFT_OUT = "left out"


def tell(event: str, text: str) -> None:
    with contextlib.suppress(KeyError, OSError):
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(os.environ[VARIABLE], flags, 0o600), "wb", buffering=0) as log:
            log.write(f"{json.dumps([event, text])}\n".encode())


class LogReader:
    def __init__(self, path: str) -> None:
        self._path = path
        self._position = 0

    def news(self) -> list[list[str]]:
        """Each event since the last call, with its text."""
        try:
            with open(self._path, "rb") as log:
                log.seek(self._position)
                whole = b"".join(log.read().rpartition(b"\n")[:2])
        except OSError:
            return []
        self._position += len(whole)
        return list(map(json.loads, whole.splitlines()))
