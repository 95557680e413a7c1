"""Turns a kernel's PTX into what the engine runs: a list of native functions, each with the places of its operands."""

import ctypes
import itertools
import math
import re
import struct
from dataclasses import dataclass

from strata_build.simulator.compiling import functions_of
from strata_build.simulator.errors import UnknownPtxError
from strata_build.simulator.ptx.flattening import flatten
from strata_build.simulator.ptx.ordering import ordered_blocks
from strata_build.simulator.ptx.registers import NARROW_BYTES, allocate
from strata_build.simulator.ptx.steps import Constant, Step
from strata_build.simulator.ptx.storage import ModuleMemory, Symbol
from strata_build.simulator.ptx.syntax import Function, PtxModule, Statement
from strata_build.simulator.ptx.word_swaps import allow_overhang

_OP = struct.Struct("QQ3qiIIBBBx")  # as `Op` in native/machine.h
_MOST_OPS = 2**20
_MOST_THREADS = 1024


class Buffer:
    """Bytes at an address that suits any vector."""

    def __init__(self, data: bytes) -> None:
        self._memory = ctypes.create_string_buffer(len(data) + NARROW_BYTES)
        self.address = -(-ctypes.addressof(self._memory) // NARROW_BYTES) * NARROW_BYTES
        ctypes.memmove(self.address, data, len(data))


@dataclass(frozen=True)
class Program:
    name: str
    module: PtxModule
    memory: ModuleMemory
    statements: list[Statement]  # that each op comes from
    ops: Buffer
    operands: Buffer
    constants: Buffer
    register_bytes: int
    parameters: list[Symbol]
    static_shared: int
    local_bytes: int
    most_threads: int
    required_block: tuple[int, ...] | None


def translate(module: PtxModule, memory: ModuleMemory, kernel: Function) -> Program:
    """Raises UnknownPtxError."""
    if "cluster" in kernel.directives and math.prod(_sizes(kernel, "reqnctapercluster") or ()) > 1:
        raise UnknownPtxError("clusters of blocks")
    flat = flatten(module, memory, kernel)
    blocks = ordered_blocks(allow_overhang(flat.steps))
    registers = allocate(blocks, flat.is_wide)
    steps = [step for block in blocks for step in block.steps]
    if len(steps) >= _MOST_OPS:
        raise UnknownPtxError("over a million instructions")
    lengths = itertools.accumulate((len(block.steps) for block in blocks), initial=0)
    starts = dict(zip((block.start for block in blocks), lengths, strict=False))
    functions = functions_of(step.form for step in steps if step.form)

    values = [value for step in steps for value in (*step.results, *step.sources)]
    constants = list(dict.fromkeys(value for value in values if isinstance(value, Constant)))
    places = {constant: 2 * NARROW_BYTES * number + 1 for number, constant in enumerate(constants)}
    offsets = [places[value] if isinstance(value, Constant) else registers.offsets[value] for value in values]
    operands = Buffer(struct.pack(f"{len(offsets)}I", *offsets))

    def packed(step: Step, first_value: int) -> bytes:
        return _OP.pack(
            functions[step.form] if step.form else 0,
            operands.address + 4 * first_value,
            *(*step.offsets, 0, 0, 0)[:3],
            registers.offsets[step.guard.register] if step.guard else -1,
            0xFFFFFFFF if step.guard and step.guard.is_inverted else 0,
            starts[step.target] if step.target else 0,
            step.flow,
            len(step.results) + len(step.sources),
            step.is_counted,
        )

    firsts = itertools.accumulate((len(step.results) + len(step.sources) for step in steps), initial=0)
    required = _sizes(kernel, "reqntid")
    return Program(
        kernel.name,
        module,
        memory,
        [step.statement for step in steps],
        Buffer(b"".join(map(packed, steps, firsts))),
        operands,
        Buffer(b"".join(map(_in_every_lane, constants))),
        registers.size,
        flat.parameters,
        flat.static_shared,
        flat.local_bytes,
        math.prod(required or _sizes(kernel, "maxntid") or (_MOST_THREADS,)),
        required,
    )


def _in_every_lane(constant: Constant) -> bytes:
    halves = constant.bits.to_bytes(8, "little")
    return halves[:4] * 32 + halves[4:] * 32


def _sizes(kernel: Function, directive: str) -> tuple[int, ...] | None:
    found = re.search(rf"\.{directive}\s+([\d,\s]+)", kernel.directives)
    return (*map(int, found[1].split(",")), 1, 1)[:3] if found else None
