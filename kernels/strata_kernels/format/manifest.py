"""A cache's manifest.json, and how it is read.

It is plain JSON, laid out so that a launch reads only the lines that it needs: a header on the first line, then
sections of one row a line, sorted by key and found by bisection. Start-up therefore costs the same for any number of
variants. Each line ends with its own checksum.
"""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

from strata_kernels.errors import CacheError, install_command, update_command
from strata_kernels.format.entries import (
    AppliedLowering,
    InductorEntry,
    KernelBlock,
    KernelEntry,
    LeftOut,
    Library,
    Row,
    TileOverride,
    Variant,
)
from strata_kernels.format.signature import Constants, Json, canonical, parse_signature
from strata_matrix import Cell, find_cell

_Row = TypeVar("_Row", bound=Row)

FORMAT = 3
FILE_NAME = "manifest.json"
RUNS = "runs"  # the folder of what runs of the compiler gave, which exists only if there are some
START = b'{"format":'
CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_SIZE = len(CHECKSUM % 0)


def group_key(kernel: KernelEntry, constants: Constants) -> str:
    """The key shared by the variants that these constants select."""
    selected = canonical([constants.get(name) for name in kernel.selectors if name not in kernel.unread])
    return f"{kernel.name}/{zlib.crc32(selected.encode()):08x}"


class Manifest:
    """One cell's cache, in a folder. Every method raises CacheError if what it reads is damaged."""

    project: str
    version: str
    cell: Cell
    toolchain: dict[str, str]
    extensions: dict[str, list[str]]  # the names of those libraries that are extensions, by their loaders
    wraps_integers = False  # whether a value beyond its parameter's type wraps around, or is refused

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.fspath(folder)
        try:
            self._data = self._open()
            self._body = self._data.find(b"\n") + 1
            first, _, rest = self._data[: self._body].partition(b',"cache":')
            if not first.startswith(START):
                raise ValueError("it does not start as a manifest does")
            self.format = int(first[len(START) :])
            if not 1 <= self.format <= FORMAT:
                raise CacheError(
                    f"{self.folder} has manifest format {self.format}, and this strata-kernels reads up to {FORMAT}.",
                    command=update_command(),
                )
            header = _parse_line(rest)
            if len(self._data) != self._body + header["size"]:
                raise ValueError("it has the wrong length")
            self.project, self.version, self.toolchain = header["project"], header["version"], header["toolchain"]
            self._sections: dict[str, list[int]] = header["sections"]
            if not all(0 <= start <= end <= header["size"] for start, end in self._sections.values()):
                raise ValueError("a section lies outside the file")
            self.extensions = header.get("extensions", {})
            cell = find_cell(header["cell"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(FILE_NAME, error) from error
        if not cell:
            raise CacheError(
                f"{self.folder} is for {header['cell']}, a cell newer than this strata-kernels.",
                command=update_command(),
            )
        self.cell = cell

    def kernel(self, name: str) -> KernelEntry | None:
        return next(iter(self._find(KernelEntry, "kernels", name)), None)

    def kernels(self) -> list[KernelEntry]:
        return self._find(KernelEntry, "kernels", "", prefix=True)

    def kernels_of(self, function: str) -> list[KernelEntry]:
        """The kernels built from the function `module:name`."""
        names = [row.get("kernel", "") for row in self._rows("functions", function, prefix=False)]
        return [kernel for name in names if (kernel := self.kernel(name))]

    def variants(self, kernel: str | None = None) -> list[Variant]:
        return self._find(Variant, "variants", f"{kernel}/" if kernel else "", prefix=True)

    def group(self, kernel: KernelEntry, constants: Constants) -> list[Variant]:
        return self._find(Variant, "variants", group_key(kernel, constants))

    def left_out(self, kernel: str | None = None) -> list[LeftOut]:
        return self._find(LeftOut, "left_out", f"{kernel}/" if kernel else "", prefix=True)

    def libraries(self, name: str | None = None, *, by_prefix: bool = False) -> list[Library]:
        return self._find(Library, "libraries", name or "", prefix=by_prefix or name is None)

    @property
    def has_compiler_runs(self) -> bool:
        return os.path.isdir(os.path.join(self.folder, RUNS))

    def blocks(self, library: Library) -> list[KernelBlock]:
        return self._find(KernelBlock, "blocks", library.file) if "blocks" in self._sections else []

    def inductor(self, part: str = "", name: str | None = None) -> list[InductorEntry]:
        if "inductor" not in self._sections:
            return []
        return self._find(InductorEntry, "inductor", part and f"{part}/{name or ''}", prefix=name is None)

    def read(self, file: str, sha256: str) -> bytes:
        """An image's bytes, checked against its hash."""
        try:
            data = self._read(file)
        except OSError as error:
            raise self._damaged(file, error.strerror) from error
        if hashlib.sha256(data).hexdigest() != sha256:
            raise self._damaged(file, "it does not match its hash")
        return data

    def image_of(self, variant: Variant, *, replayed: bool) -> tuple[str, str]:
        """The file that the driver is given, and its hash."""
        return (variant.ptx, variant.ptx_sha256) if replayed else (variant.cubin, variant.sha256)

    def stages(self) -> dict[str, str]:
        """The IR that led to its images, by Triton's names for the stages. A wheel holds none."""
        return {}

    def _open(self) -> mmap.mmap | bytes:
        with open(os.path.join(self.folder, FILE_NAME), "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _read(self, file: str) -> bytes:
        with open(os.path.join(self.folder, file), "rb") as image:
            return image.read()

    def _damaged(self, file: str, cause: object) -> CacheError:
        parent, cell = os.path.split(os.path.abspath(self.folder))
        project = os.path.basename(parent).replace("_", "-")
        return CacheError(
            f"{os.path.join(self.folder, file)} is damaged: {cause}.",
            command=install_command(project, cell, version=getattr(self, "version", None)),
        )

    def _find(self, of: type[_Row], section: str, key: str, *, prefix: bool = False) -> list[_Row]:
        rows = self._rows(section, key, prefix=prefix)
        try:
            if self.format < FORMAT:
                from strata_kernels.format.older_manifests import upgraded

                rows = [upgraded(row, of, self.format, self.kernel) for row in rows]
            return [_parse_row(of, row) for row in rows]
        except KeyError as error:
            raise self._damaged(FILE_NAME, f"a row lacks {error}") from error
        except (TypeError, AttributeError) as error:
            raise self._damaged(FILE_NAME, error) from error

    def _rows(self, section: str, key: str, *, prefix: bool) -> list[Json]:
        wanted = row_start(key)[: -1 if prefix else None]
        try:
            start, end = (self._body + offset for offset in self._sections[section])
            lines = self._lines_from(self._first_at_least(wanted, start, end), end)
            rows = []
            for line in lines:
                # The line after the last match is checked too, in case damage to its key ended the run early.
                row = _parse_line(line)
                if not line.startswith(wanted):
                    break
                rows.append(row)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(FILE_NAME, error) from error
        return rows

    def _first_at_least(self, wanted: bytes, low: int, high: int) -> int:
        while low < high:
            line = max(low, self._data.rfind(b"\n", low, (low + high) // 2) + 1)
            if self._data[line : line + len(wanted)] < wanted:
                low = _verified_end(self._data, line, high)
            else:
                high = line
        return low

    def _lines_from(self, position: int, end: int) -> Iterator[bytes]:
        while position < end:
            following = self._data.find(b"\n", position, end) + 1 or end
            yield self._data[position:following]
            position = following


def _parse_row(of: Any, row: Json) -> Any:
    """Fields that a later release adds are passed over."""
    if "signature" in of._fields:
        row["signature"] = parse_signature(row["signature"])
    if of is KernelEntry:
        row["unread"] = tuple(row.get("unread", ()))
    if of is Library:
        row["attached"] = tuple(map(tuple, row.get("attached", ())))
    if of is Variant:
        row["lowerings"] = tuple(_parse_row(AppliedLowering, each) for each in row["lowerings"])
        row["override"] = row["override"] and _parse_row(TileOverride, row["override"])
    return of._make(map(row.__getitem__, of._fields))


def _verified_end(data: mmap.mmap | bytes, line: int, limit: int) -> int:
    """Where a line ends. A damaged key would send the bisection past rows that exist, so the line is checked."""
    end = data.find(b"\n", line, limit) + 1 or limit
    _checked(data[line:end])
    return end


def _checked(line: bytes) -> bytes:
    text = line.rstrip(b",\n")
    if text[-_CHECKSUM_SIZE:] != CHECKSUM % zlib.crc32(text[:-_CHECKSUM_SIZE]):
        raise ValueError("a line does not match its checksum")
    return text


def _parse_line(line: bytes) -> Json:
    row: Json = json.loads(_checked(line).decode())
    return row


def row_start(key: str) -> bytes:
    return b'{"key":' + json.dumps(key).encode()
