"""Where variables lie: a module's in this process's memory, and a kernel's at offsets in their spaces."""

import ctypes
import re
from collections.abc import Iterable
from typing import NamedTuple

from strata_build.simulator.errors import UnknownPtxError
from strata_build.simulator.ptx.literals import bits_of_literal, integer_in
from strata_build.simulator.ptx.syntax import NAME, Variable, bits_of

# The top byte of a generic address, as `Space` in native/memory.h.
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 56, "local": 2 << 56, "param": 3 << 56}
_GAP = 64  # between a module's variables, so that a step past the end of one is in none
_POINTER = re.compile(rf"(?:(0x[fF0]+)\()?(?:generic\()?({NAME})\)?(\s*\+\s*\w+)?\)?")


class Symbol(NamedTuple):
    space: str
    address: int
    size: int


class Region(NamedTuple):
    """Global memory that a kernel may reach."""

    start: int
    size: int


class Layout:
    """Gives out the offsets of one space."""

    def __init__(self, space: str) -> None:
        self._space = space
        self.size = 0

    def place(self, variable: Variable) -> Symbol:
        start = -(-self.size // variable.alignment) * variable.alignment
        self.size = start + variable.size
        return Symbol(self._space, start, variable.size)


class ModuleMemory:
    """The global and constant variables, which keep their values from one launch to the next."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._buffers: list[ctypes.Array[ctypes.c_char]] = []
        self.regions: list[Region] = []
        self.symbols: dict[str, Symbol] = {}
        for variable in variables:
            if variable.space in ("global", "const"):
                self.symbols[variable.name] = self.place(variable)

    def place(self, variable: Variable) -> Symbol:
        buffer = ctypes.create_string_buffer(variable.size + variable.alignment + _GAP)
        start = -(-ctypes.addressof(buffer) // variable.alignment) * variable.alignment
        initial = self._initial_bytes(variable)[: variable.size]
        ctypes.memmove(start, initial, len(initial))
        self._buffers.append(buffer)
        self.regions.append(Region(start, variable.size))
        return Symbol("global", start, variable.size)

    def _initial_bytes(self, variable: Variable) -> bytes:
        bits = bits_of(variable.type)
        items = re.sub(r"[{}]", "", variable.initial).split(",") if variable.initial else []
        values = (self._value(item.strip(), variable.type) for item in items)
        return b"".join((value % 2**bits).to_bytes(bits // 8, "little") for value in values)

    def _value(self, text: str, type_name: str) -> int:
        if not (pointer := _POINTER.fullmatch(text)):
            return bits_of_literal(text, type_name)
        mask, name, offset = pointer.groups()
        if name not in self.symbols:
            raise UnknownPtxError(f"a table that points to the function {name}")
        address = self.symbols[name].address + integer_in(offset or "0")
        return address >> int(mask, 16).bit_length() - 8 if mask else address
