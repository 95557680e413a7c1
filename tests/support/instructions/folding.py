"""NVIDIA's own answers with no GPU: given constants, ptxas computes many instructions itself."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from strata_build.toolchains import cuda_toolchain
from strata_matrix import find_cell
from support.instructions.kernels import scope_of
from support.ptx_kernels import kernel_around

_ENTRY = ".visible .entry probe"
_LINE = re.compile(r"^(\S+:)$|/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+) ?([^;]*);", re.MULTILINE)


def tool(name):
    return cuda_toolchain(find_cell("sm90-cu12")).tool(name)


def assemble(ptx, target):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in.ptx").write_text(ptx)
        done = subprocess.run([tool("ptxas"), "-arch", target, "in.ptx"], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return Path(folder, "elf.o").read_bytes()


def folded(cases, inputs):
    """For each case, its results and whether ptxas computed each. They go together, since the tools start slowly."""
    shapes = [(len(case.results), each.shape[1]) for case, each in zip(cases, inputs, strict=True)]
    head, _, _ = kernel_around("", 1, "sm_90").partition(_ENTRY)
    kernels = (
        f"{_ENTRY}{number}{kernel_around(_body(*pair), 1).partition(_ENTRY)[2]}"
        for number, pair in enumerate(zip(cases, inputs, strict=True))
    )
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(assemble(head + "".join(kernels), "sm_90"))
        listing = subprocess.check_output([tool("nvdisasm"), "-c", "-ndf", cubin.name], text=True)
    _, *parts = re.split(r"^probe(\d+):$", listing, flags=re.MULTILINE)
    listings = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    return [_results(_constant_stores(listings[number]), shape) for number, shape in enumerate(shapes)]


def _body(case, inputs):
    def scope(thread):
        def store(number):
            at = 8 * (number * inputs.shape[1] + thread)
            return f"st.volatile.global.u32 [%at0+{at}], %r0; st.volatile.global.u32 [%at0+{at + 4}], %r1;"

        return scope_of(case, lambda number: f"mov.u64 %d0, {inputs[number, thread]:#x};", store)

    return "\n".join(map(scope, range(inputs.shape[1])))


def _results(stored, shape):
    offsets = range(0, 8 * shape[0] * shape[1], 4)
    results = np.array([stored.get(at, 0) for at in offsets], np.uint32).view(np.uint64).reshape(shape)
    return results, np.array([at in stored for at in offsets]).reshape(*shape, 2).all(2)


def _constant_stores(listing):
    """The word that is stored at each offset, where straight code sets its register to a constant."""
    stored = {}
    known = {}
    for label, guard, opcode, text in _LINE.findall(listing):
        operands = text.strip().replace(".reuse", "").split(", ")
        known["RZ"] = 0
        if label or opcode.startswith(("BRA", "CALL")):
            known.clear()
        elif opcode.startswith("STG"):
            if operands[1] in known and not guard:
                stored[int(operands[0].rstrip("]").partition("+")[2] or "0", 0)] = known[operands[1]]
        else:
            value = None if guard else _constant(opcode, operands[1:], known)
            for number in re.findall(r"\bR(\d+)", " ".join(operands[:2]))[:1]:
                known.pop(f"R{number}", None)
                if re.search(r"^(D|CS2R)|64|WIDE", opcode):
                    known.pop(f"R{int(number) + 1}", None)
            if value is not None:
                known[operands[0]] = value
    return stored


def _constant(opcode, sources, known):
    if opcode == "MOV" or (opcode.startswith("IMAD.MOV") and sources[:2] == ["RZ", "RZ"]):
        return int(sources[-1], 0) % 2**32 if "0x" in sources[-1][:3] else known.get(sources[-1])
    if opcode.startswith("HFMA2") and sources[:2] == ["-RZ", "RZ"] and len(sources) == 4 and "NAN" not in str(sources):
        return int.from_bytes(struct.pack(">2e", *map(float, sources[2:])))
    return None
