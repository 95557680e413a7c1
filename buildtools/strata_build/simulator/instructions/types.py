"""PTX's types, and how C++ reads and writes their bits. native/numbers.h has the functions that this names."""

from typing import NamedTuple


class Type(NamedTuple):
    element: str  # its name, without an x2
    bits: int  # that an element takes
    parts: int = 1

    @property
    def is_float(self) -> bool:
        return self.element[0] in "fte" or self.element in ("bf16", "ue8m0", "ue4m3")

    @property
    def is_signed(self) -> bool:
        return self.element[0] == "s"

    @property
    def is_wide(self) -> bool:
        return self.bits * self.parts > 32

    @property
    def raw(self) -> str:
        """The C++ type of a register's bits."""
        return "u64" if self.is_wide else "u32"

    @property
    def integer(self) -> str:
        """The C++ type of an element, taken as an integer."""
        return f"{'s' if self.is_signed else 'u'}{max(self.bits, 8)}"

    @property
    def doubled(self) -> str:
        return f"{'s' if self.is_signed else 'u'}{2 * self.bits}"

    @property
    def limits(self) -> tuple[str, str]:
        """The least and the largest integer, in C++."""
        largest = 2 ** (self.bits - self.is_signed) - 1
        return f"{self.integer}({f'~{largest}ull' if self.is_signed else 0})", f"{self.integer}({largest}ull)"

    def read(self, raw: str, *, flushes: bool = False) -> str:
        if self.element == "pred":
            return f"({raw} != 0)"
        if self.is_float:
            return f"from_{self.element}({self.flush(raw) if flushes else raw})"
        if self.bits < 8:
            return f"({self.integer}(({raw}) << {8 - self.bits}) >> {8 - self.bits})"
        return f"{self.integer}({raw})"

    def write(self, value: str, *, flushes: bool = False) -> str:
        """A signed integer on its own fills its register."""
        if self.element == "pred":
            return f"-u32(bool({value}))"
        if self.is_float:
            raw = f"to_{self.element}({value})"
            return self.flush(raw) if flushes else raw
        return f"{self.integer if self.parts == 1 else f'u{max(self.bits, 8)}'}({value})"

    def zero_if_tiny(self, value: str, doubled: str) -> str:
        """`.ftz` flushes what would be subnormal with all of its digits, though it may round to the least normal."""
        least = "0x1p-13f" if self.element == "f16" else "0x1p-125f"
        is_tiny = f"__builtin_fabsf({self.read(self.write(doubled))}) < {least}"
        return f"({is_tiny} ? __builtin_copysignf(0, {value}) : {value})"

    def flush(self, raw: str) -> str:
        return f"flush(u64({raw}))" if self.bits == 64 else f"flush(u32({raw}), {self.element.upper()})"

    def as_bits(self) -> "Type":
        return Type(f"b{self.bits}", self.bits, self.parts)


def _named(prefixes: str, sizes: tuple[int, ...]) -> tuple[str, ...]:
    return tuple(f"{prefix}{size}" for prefix in prefixes for size in sizes)


SIGNED = _named("s", (16, 32, 64))
INTEGERS = _named("su", (16, 32, 64))
BYTES = ("s8", "u8")
BITS = _named("b", (16, 32, 64))
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)
MINIFLOATS = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1")

_SINGLE = {name: int(name[1:]) for name in _named("bsu", (4, 8, 16, 32, 64)) + _named("f", (16, 32, 64))}
_SINGLE |= {"pred": 32, "bf16": 16, "tf32": 32, "ue8m0": 8, "ue4m3": 8} | dict.fromkeys(MINIFLOATS, 8) | {"e2m1": 4}
TYPES = {name: Type(name, bits) for name, bits in _SINGLE.items()}
TYPES |= {f"{name}x2": Type(name, bits, 2) for name, bits in _SINGLE.items() if bits <= 32}

PRED = TYPES["pred"]
U32 = TYPES["u32"]
S32 = TYPES["s32"]
U64 = TYPES["u64"]
F32 = TYPES["f32"]
