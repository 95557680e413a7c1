"""Bounded reads. Offsets and sizes come from the file itself, so none is trusted."""

from typing import IO, NamedTuple


class FormatError(Exception):
    """The bytes contradict their format. `reader` adds the file's name."""


class Window(NamedTuple):
    """A byte range of a seekable file."""

    stream: IO[bytes]
    start: int
    size: int

    def part(self, offset: int, size: int, what: str) -> "Window":
        if offset < 0 or size < 0 or offset + size > self.size:
            raise FormatError(f"{what} at byte {self.start + offset} runs past byte {self.start + self.size}")
        return Window(self.stream, self.start + offset, size)

    def read(self, offset: int, size: int, what: str) -> bytes:
        self.stream.seek(self.part(offset, size, what).start)
        data = self.stream.read(size)
        if len(data) < size:
            raise FormatError(f"the file ends inside {what}")
        return data

    def peek(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes: fewer where the window ends."""
        return self.read(offset, min(size, self.size - offset), "a read")
