"""What a wheel holds of a run of the compiler beside its output, and the proof that a command would give that output.

A command names each folder by a link: `folder0` holds the source, and the others follow in the order of its flags.
"""

import json
import os
from collections.abc import Iterator, Sequence

from strata_kernels.format.digests import digest
from strata_kernels.format.sources import SourceReader
from strata_matrix.tuples import NamedTuple

PRODUCTS = {"cubin": ".cubin", "ptx": ".ptx", "fatbin": ".fatbin", "object": ".o", "library": ".so"}
KEY_LENGTH = 24
# The questions that a wheel answers for a compiler that is absent.
PROBES = {
    "nvcc": ("--version", "-V", "--list-gpu-arch", "-arch-ls", "--list-gpu-code", "-code-ls"),
    "c++": ("--version", "-dumpversion", "-dumpfullversion", "-dumpmachine"),
    "cuobjdump": ("--version", "-V"),
}
DUMPS = {"-symbols": "--dump-elf-symbols", "-res-usage": "--dump-resource-usage"}  # cuobjdump's, of a cubin


def key_of(*parts: object) -> str:
    return digest(json.dumps(parts).encode())[:KEY_LENGTH]


class CompilerStep(NamedTuple):
    """A compile or a link, as far as its command and its own input tell."""

    tool: str
    product: str
    flags: Sequence[str]
    inputs: Sequence[str]  # a compile has its source's suffix and hash. A link has each object's hash or source's key
    name: str  # of the first input. It is no part of the key, since many programs draw it at random

    @property
    def key(self) -> str:
        return key_of(self.tool, self.product, self.flags, self.inputs)


class Details(NamedTuple):
    """A row's first attached file. Each later one has the `Reads` of one of its compiles."""

    steps: list[CompilerStep]  # its compiles, and then any link
    said: str  # ptxas's warnings, and its report if a flag asks for that
    answers: dict[str, str]  # to `PROBES`, by the tool and its flag
    dumps: dict[str, str]  # by the short flag

    @classmethod
    def parse(cls, data: bytes) -> "Details":
        steps, *rest = json.loads(data)
        return cls([CompilerStep(*step) for step in steps], *rest)


class Reads(NamedTuple):
    """All that a compile found, or looked for in vain, outside the locked toolchain. Each path starts with a link."""

    files: dict[str, str]  # each header's hash
    names: list[str]  # looked for in every include folder
    beside: dict[str, list[str]]  # looked for in one folder, by a file that lies there
    present: list[str]  # those of all these places that hold a file

    def places(self, include: Sequence[str], folders: Sequence[str], reader: SourceReader) -> Iterator[str]:
        """Those that hold a file now."""
        for folder, names in [*((link, self.names) for link in include), *self.beside.items()]:
            real = path_of(folder, folders)
            yield from (f"{folder}/{name}" for name in names if reader.has(real, name))


def path_of(linked: str, folders: Sequence[str]) -> str:
    link, _, name = linked.partition("/")
    return os.path.join(folders[int(link.removeprefix("folder"))], name)
