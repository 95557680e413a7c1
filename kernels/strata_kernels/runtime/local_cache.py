"""The user's own cache of live compiles: a folder with one file an entry, which any number of processes may share.

An entry is written whole and then renamed, and is checked as it is read. So no failure is worse than a miss. Its first
line is a checksum of the rest, its second lists its parts, and those follow, each compressed.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
import zlib
from collections.abc import Iterator

from strata_kernels.errors import StrataError, log_detail
from strata_matrix.tuples import NamedTuple

DEFAULT_LIMIT = 2 * 10**9
_START = b"strata-kernels cache 1 %08x\n"
# The folder may be one that holds other things too, so only such files are ever read or removed.
_OURS = re.compile(r"([a-z]+-[0-9a-f]{32})\.strata(\.[0-9a-f]{16})?")
_LOCKS = "strata.locks"
_BLOCK = 4096  # bytes that even the smallest file takes
_SLACK = 16  # the folder is measured each time that a process has added this fraction of the limit
_SECONDS_BETWEEN_TOUCHES = 600
_SECONDS_TO_WRITE = 3600  # an unfinished file that is older was left by a killed process


class CacheEntry:
    """Raises ValueError if the bytes are not those that were written under this key."""

    def __init__(self, key: str, data: bytes) -> None:
        self.key = key
        self.data = data
        first = len(_START % 0)
        if data[:first] != _START % zlib.crc32(memoryview(data)[first:]):
            raise ValueError("it does not match its checksum")
        offset = data.index(b"\n", first) + 1
        written_as, sizes = json.loads(data[first:offset])
        if written_as != key:
            raise ValueError("it has another entry's name")
        self.parts: dict[str, slice] = {}
        for name, size in sizes.items():
            self.parts[name] = slice(offset, offset + size)
            offset += size

    @classmethod
    def of(cls, key: str, parts: dict[str, bytes]) -> CacheEntry:
        packed = {name: zlib.compress(data, 1) for name, data in parts.items()}
        listing = json.dumps([key, {name: len(data) for name, data in packed.items()}]).encode()
        body = b"".join([listing, b"\n", *packed.values()])
        return cls(key, _START % zlib.crc32(body) + body)

    def read(self, part: str) -> bytes:
        return zlib.decompress(self.data[self.parts[part]])


class StoredFile(NamedTuple):
    used: float
    size: int
    name: str
    key: str | None  # None until it is whole


class LocalCache:
    """A key is a kind and 32 hex digits, as in `image-0a1b...`. What cannot be written is kept in memory."""

    def __init__(self, folder: str, limit: int) -> None:
        self.folder = folder
        self.limit = limit
        self._unwritten: dict[str, CacheEntry] = {}
        self._room = 0  # bytes that may be added before the folder is measured again
        self._locks: int | None = None

    def get(self, key: str) -> CacheEntry | None:
        if entry := self.peek(key):
            self.touch(key)
        return entry

    def peek(self, key: str) -> CacheEntry | None:
        """As `get`, but it does not count as a use."""
        try:
            with open(self.path_of(key), "rb") as file:
                return CacheEntry(key, file.read())
        except ValueError as error:
            log_detail(__name__, "%s is damaged, and is passed over: %s", self.path_of(key), error)
        except OSError:
            pass
        return self._unwritten.get(key)

    def touch(self, key: str) -> bool:
        """Marks an entry as used, so that others are removed first. False if there is none."""
        try:
            used = os.stat(self.path_of(key)).st_mtime
        except OSError:
            return key in self._unwritten
        if time.time() - used > _SECONDS_BETWEEN_TOUCHES:
            with contextlib.suppress(OSError):
                os.utime(self.path_of(key))
        return True

    def put(self, key: str, parts: dict[str, bytes]) -> CacheEntry:
        entry = self._unwritten[key] = CacheEntry.of(key, parts)
        if _on_disk(len(entry.data)) > self.limit:
            return entry
        unfinished = f"{self.path_of(key)}.{os.urandom(8).hex()}"
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._make_room(_on_disk(len(entry.data)))
            with open(unfinished, "xb") as file:
                file.write(entry.data)
            os.replace(unfinished, self.path_of(key))
            self._unwritten.pop(key, None)
        except OSError as error:
            log_detail(__name__, "%s is kept in memory: %s", key, error)
            with contextlib.suppress(OSError):
                os.remove(unfinished)
        return entry

    @contextlib.contextmanager
    def making(self, key: str, patience: float) -> Iterator[None]:
        """Waits for another process that is making this entry, for so many seconds. A killed one holds nothing up."""
        import fcntl

        byte = int(key[-7:], 16)
        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as held:
            while self.limit and time.monotonic() < deadline:
                try:
                    locks = self._open_locks()
                except OSError:
                    break
                try:
                    fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                    held.callback(fcntl.lockf, locks, fcntl.LOCK_UN, 1, byte)
                except (BlockingIOError, PermissionError):
                    time.sleep(0.02)
                    continue
                except OSError:
                    pass  # a file system with no locks, on which work may be done twice
                break
            yield

    def files(self) -> list[StoredFile]:
        """Those that were used longest ago come first."""
        found = []
        with contextlib.suppress(FileNotFoundError):
            for name in filter(None, map(_OURS.fullmatch, os.listdir(self.folder))):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(self.folder, name[0]))
                    found.append(
                        StoredFile(status.st_mtime, _on_disk(status.st_size), name[0], None if name[2] else name[1])
                    )
        return sorted(found, key=lambda file: file.used)

    def remove(self, file: StoredFile) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.folder, file.name))

    def path_of(self, key: str) -> str:
        return os.path.join(self.folder, f"{key}.strata")

    def _open_locks(self) -> int:
        """It stays open: closing any descriptor of a file drops all of a process's locks on it."""
        if self._locks is None:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            self._locks = os.open(os.path.join(self.folder, _LOCKS), os.O_RDWR | os.O_CREAT, 0o666)
        return self._locks

    def _make_room(self, size: int) -> None:
        self._room -= size
        if self._room >= 0:
            return
        self._room = self.limit // _SLACK
        files = self.files()
        excess = sum(file.size for file in files) + size + self._room - self.limit
        for file in files:
            if excess > 0 if file.key else time.time() - file.used > _SECONDS_TO_WRITE:
                self.remove(file)
                excess -= file.size


def user_cache() -> LocalCache:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.path.expanduser(os.environ.get("STRATA_KERNELS_CACHE") or os.path.join(caches, "strata-kernels"))
    limit = _parse_limit(text) if (text := os.environ.get("STRATA_KERNELS_CACHE_SIZE")) else DEFAULT_LIMIT
    has_home = not folder.startswith("~")
    return _shared(os.path.abspath(folder), limit if has_home else 0)


_shared = functools.cache(LocalCache)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _parse_limit(text: str) -> int:
    import argparse

    from strata_kernels.format.sizes import parse_size

    try:
        return parse_size(text)
    except argparse.ArgumentTypeError as error:
        raise StrataError(f"STRATA_KERNELS_CACHE_SIZE: {error}.") from None
