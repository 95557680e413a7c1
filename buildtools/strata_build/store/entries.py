"""Reads and writes the store's entries.

An entry is one file: a checksum, a line of JSON and the image. One that is damaged counts as absent, and builds that
share a store need no lock, because both would write the same bytes.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from strata_build.store.files import write_atomically
from strata_build.store.own_code import code_hash
from strata_kernels.format.digests import digest
from strata_kernels.format.signature import Json


@dataclass(frozen=True)
class Entry:
    facts: Json
    data: bytes = b""


def key_of(*inputs: Any) -> str:
    return digest(json.dumps(inputs, separators=(",", ":")).encode())


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder / "v1"
        self._locks: dict[str, threading.Lock] = {}

    def path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def get(self, key: str) -> Entry | None:
        try:
            checksum, _, body = self.path(key).read_bytes().partition(b"\n")
        except FileNotFoundError:
            return None
        if checksum != digest(key.encode() + body).encode():
            return None
        with contextlib.suppress(OSError):  # a read-only store still serves
            os.utime(self.path(key))  # pruning goes by last use
        facts, _, data = body.partition(b"\n")
        return Entry(json.loads(facts), data)

    def put(self, key: str, entry: Entry) -> None:
        body = json.dumps(entry.facts).encode() + b"\n" + entry.data
        write_atomically({self.path(key): digest(key.encode() + body).encode() + b"\n" + body}, durable=False)

    def produce(
        self, key: str, make: Callable[[], Entry], is_current: Callable[[Entry], bool] = lambda entry: True
    ) -> Entry:
        """The stored entry, or a new one. Threads that want the same key wait for the first.

        `key` covers the inputs. The `code_hash` of the module that `make` is written in is added here.
        An entry whose facts say "transient" is not kept.
        """
        key = key_of(key, code_hash(make.__module__))
        with self._locks.setdefault(key, threading.Lock()):
            entry = self.get(key)
            if entry is None or not is_current(entry):
                entry = make()
                if not entry.facts.get("transient"):
                    self.put(key, entry)
                _thread.made = made_by_this_thread() + 1
            return entry


_thread = threading.local()
_Result = TypeVar("_Result")
_MOST_AT_ONCE = 128  # they only wait: for one of --jobs, or for a cluster


def made_by_this_thread() -> int:
    """How many entries this thread has made. It tells a compiled result from a cached one."""
    return getattr(_thread, "made", 0)


def all_at_once(steps: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """Runs each step on a thread of its own, and counts what they make as this thread's. All end before any raises."""
    made: list[int] = []

    def counted(step: Callable[[], _Result]) -> _Result:
        before = made_by_this_thread()
        try:
            return step()
        finally:
            made.append(made_by_this_thread() - before)

    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        futures = [pool.submit(counted, step) for step in steps]
    _thread.made = made_by_this_thread() + sum(made)
    return [future.result() for future in futures]
