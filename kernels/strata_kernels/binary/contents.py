"""The values that the readers return."""

import re
from typing import Literal, NamedTuple

from strata_kernels.errors import StrataError
from strata_matrix import Target, Version

Compression = Literal["lz4", "zstd"]
TORCH_LIBRARY = re.compile(r"lib(c10|torch)(_cpu|_cuda|_cuda_cpp|_cuda_cu|_hip|_python)?\.so")


class BinaryError(StrataError):
    """A file is missing, damaged, or of no format that holds CUDA code."""


class NotLoadableError(BinaryError):
    """A linker script or a static archive: whole, but of use only to a linker."""


class Image(NamedTuple):
    kind: Literal["cubin", "ptx"]
    target: Target
    ptx_version: Version | None = None
    compression: Compression | None = None
    cuda_major: int | None = None  # of the toolkit that built a cubin, where its headers tell

    @property
    def compressed(self) -> bool:
        return self.compression is not None

    def __str__(self) -> str:
        if self.kind == "cubin":
            return str(self.target)
        return f"compute_{self.target.number}{self.target.suffix} (PTX {self.ptx_version})"


class Fatbin(NamedTuple):
    """Builds of the same code, of which the driver loads one. A bare cubin or PTX file counts as a fatbin of one.

    With separate compilation (`-rdc`) each source file leaves a "relocatable" fatbin, and nvcc's device link joins
    them into a "linked" one. A "stub" holds nothing to run: nvcc leaves one for a source file of host code alone, and
    one for the device link, which it runs even with nothing to join.
    """

    images: tuple[Image, ...]
    stage: Literal["whole", "relocatable", "linked", "stub"] = "whole"
    other_entries: int = 0  # neither cubin nor PTX, such as LTO IR


class Binary(NamedTuple):
    fatbins: tuple[Fatbin, ...]
    needed: tuple[str, ...] = ()
    # Of a library that links torch's: the symbols in torch's namespaces that it must be given, and those that it has.
    takes_from_torch: frozenset[str] = frozenset()
    adds_to_torch: frozenset[str] = frozenset()
    host: str | None = None  # the platform of its host code, such as "linux-aarch64"

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for fatbin in self.fatbins for image in fatbin.images)

    @property
    def torch_libraries(self) -> tuple[str, ...]:
        return tuple(filter(TORCH_LIBRARY.fullmatch, self.needed))

    @property
    def cudart_major(self) -> int | None:
        """The major of the shared cudart that it links. None if it links cudart statically, or not at all."""
        for name in self.needed:
            if windows := re.fullmatch(r"cudart64_(\d\d)\d?(-\w+)?\.dll", name.lower()):
                return int(windows[1])
            # auditwheel renames a bundled copy to libcudart-<hash>.so.12.4.127.
            stem, _, version = name.partition(".so.")
            major = version.partition(".")[0]
            if stem.partition("-")[0] == "libcudart" and major.isdecimal() and len(major) < 3:
                return int(major)
        return None
