"""Links objects into a shared library, with the locked compiler and against locked libraries alone."""

import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from strata_build.compilers.blocks import registers_used
from strata_build.compilers.nvcc import Nvcc
from strata_build.compilers.tools import Tools
from strata_build.store import Entry, digest, key_of
from strata_build.toolchains import Component, CudaToolchain
from strata_build.toolchains.torches import LIBRARIES, LockedTorch
from strata_kernels.binary import defined_symbols, read_binary, undefined_symbols
from strata_kernels.binary.reader import why_wrong_target
from strata_kernels.lowering.ptxas import read_resources
from strata_kernels.processes.children import CompileError
from strata_matrix import BUILD_PLATFORM, Cell

_PRELOAD = Path(__file__).with_name("preload.cpp")
_LATER_RUNTIME = Path(__file__).with_name("later_runtime.cpp")
_COMMON = ["-shared", "-s", "-Wl,--exclude-libs,ALL,--as-needed,--gc-sections,--allow-shlib-undefined"]
# Undefined symbols are listed, and judged afterwards.
_LISTING = ["-Wl,--no-undefined,--warn-unresolved-symbols,--no-demangle"]
# The locked compiler's C++ runtime is newer than a manylinux_2_28 system's, so a library has its own linked in.
_OWN_RUNTIME = [
    "-l:libstdc++.a",
    "-static-libstdc++",
    "-static-libgcc",
    "-Wl,-Bsymbolic",  # builds of one library with other defines may share a process
    "-Wl,--wrap=__cudaRegisterFunction",
]
_SYSTEM = ["-lm", "-ldl", "-lrt", "-lpthread", "-lgcc", "-lgcc_s", "-lc"]
# Parts of the new runtime that keep no state, and so may stand beside an old one.
_STATELESS = re.compile(r"(lt\d+-)?(w?string-inst|sstream-inst|futex|fs_(dir|ops|path)|floating_(from|to)_chars)\.o")


@dataclass(frozen=True)
class Linking:
    cell: Cell
    toolchain: CudaToolchain
    target: str
    is_relocatable: bool
    nvidia: tuple[str, ...]
    packaged: tuple[Path, ...]
    shares_runtime: bool = False  # as an extension does, whose strings and exceptions pass to other libraries
    torch: LockedTorch | None = None
    is_as_given: bool = False  # its objects have the targets that their program chose

    @property
    def oldest_runtime(self) -> Component:
        return Component("oldest-libstdcxx", BUILD_PLATFORM)

    @property
    def components(self) -> list[str]:
        return sorted({str(self.cell.cuda.libraries[name]["component"]) for name in self.nvidia})

    @property
    def key(self) -> list[Any]:
        toolchain = self.toolchain
        locked = [Component(f"{name}-{toolchain.cuda}", BUILD_PLATFORM) for name in self.components]
        locked += [toolchain.host.component, self.oldest_runtime, *([self.torch.component] if self.torch else [])]
        files = [digest(path.read_bytes()) for path in (_PRELOAD, _LATER_RUNTIME, *self.packaged)]
        options = [self.target, self.is_relocatable, self.nvidia, self.shares_runtime, self.is_as_given]
        return [toolchain.fingerprint, [each.fingerprint for each in locked], files, options]


def link(objects: Sequence[Entry], linking: Linking, tools: Tools) -> Entry:
    """The facts' "unresolved" are the symbols that nothing defines. Raises CompileError for any other fault."""

    def make() -> Entry:
        with tempfile.TemporaryDirectory(prefix="strata-") as name:
            return _Linker(linking, Path(name).resolve(), tools).link(objects)

    return tools.store.produce(key_of("library", linking.key, [digest(entry.data) for entry in objects]), make)


def demangled(symbols: Sequence[str], toolchain: CudaToolchain, tools: Tools) -> list[str]:
    def make() -> Entry:
        with tempfile.TemporaryDirectory(prefix="strata-") as name:
            Path(name, "symbols").write_text("\n".join(symbols), encoding="utf-8")
            command = [str(toolchain.host.tool("c++filt")), "@symbols"]
            return Entry({"names": tools.children.run(command, cwd=Path(name), env=toolchain.env)[1].splitlines()})

    return list(tools.store.produce(key_of("names", symbols), make).facts["names"]) if symbols else []


class _Linker:
    def __init__(self, linking: Linking, work: Path, tools: Tools) -> None:
        self._linking = linking
        self._toolchain = linking.toolchain
        self._work = work
        self._tools = tools

    def link(self, objects: Sequence[Entry]) -> Entry:
        linking = self._linking
        toolchain = self._toolchain
        output = self._work / "library.so"
        inputs = [f"{index}.o" for index in range(len(objects))]
        for name, entry in zip(inputs, objects, strict=True):
            (self._work / name).write_bytes(entry.data)
        device_report = ""
        if linking.is_relocatable:
            device_report = self._link_device_code(inputs)
            inputs.append("device.o")
        torch = [linking.torch.folder / f"lib/lib{name}.so" for name in LIBRARIES] if linking.torch else []
        homes = [toolchain.target_folder(name) for name in (None, *linking.components)]
        folders = [home / sub for home in homes for sub in ("lib", "lib64", "lib/stubs")]
        names = [*(f"lib{name}.so" for name in linking.nvidia), f"libcudart.so.{toolchain.version.major}"]
        if not linking.shares_runtime:
            (self._work / _PRELOAD.name).write_bytes(_PRELOAD.read_bytes())
            self._run("g++", "-O2", "-fPIC", f"-I{homes[0]}/include", "-c", _PRELOAD.name, "-o", "preload.o")
            inputs.insert(0, "preload.o")
        toolchain.host.write_specs(self._work / "builtin.specs")
        if toolchain.is_cross:
            found = [next(folder / name for folder in folders if (folder / name).exists()) for name in names]
            others = self._stubs([*linking.packaged, *found], inputs)
        else:
            if linking.is_relocatable:
                inputs.append("-lcudadevrt")
            inputs += [f"-L{folder}" for folder in folders]
            others = [flag for path in (*linking.packaged, *torch) for flag in (f"-L{path.parent}", f"-l:{path.name}")]
            others += [f"-l:{name}" for name in names]
        # The C++ runtime comes first. Other libraries export bits of it by accident, and may stop doing so.
        if linking.shares_runtime:
            openmp = ["-lgomp"] if torch else []
            inputs += [*self._shared_runtime(), *others, *openmp, *_SYSTEM]
        else:
            inputs += [*_OWN_RUNTIME, *others]
        report = self._run(
            "g++", "-specs=builtin.specs", "-O2", "-fPIC", *_COMMON, *_LISTING, *inputs, "-o", output.name
        )

        has_kernels = any(entry.facts["bounds"] for entry in objects)
        if (
            has_kernels
            and not linking.is_as_given
            and (wrong := why_wrong_target(output, linking.target, {"cubin", "ptx"}))
        ):
            raise CompileError(f"It {wrong}.")
        undefined = sorted(undefined_symbols(output))
        from_torch = {symbol for path in torch for symbol in defined_symbols(path, undefined)}
        if from_torch:
            from_torch -= defined_symbols(self._oldest_runtime(), from_torch)
        initializers = map(os.fsdecode, re.findall(rb"\0(PyInit_\w+)", output.read_bytes()))
        facts = {
            "needed": list(read_binary(output).needed),
            "undefined": undefined,
            "unresolved": sorted(set(re.findall(r"undefined reference to `([^']+)'", report))),
            "from_torch": sorted(from_torch),
            "modules": sorted(defined_symbols(output, initializers)),
            "versions": _versions_needed(output),
            "kernels": registers_used(device_report),
        }
        return Entry(facts | read_resources(device_report), output.read_bytes())

    def _link_device_code(self, inputs: list[str]) -> str:
        target = self._linking.target
        arguments = ["-dlink", f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}", "--no-compress"]
        arguments += ["-Wno-deprecated-gpu-targets", "-Xcompiler=-fPIC", "-Xnvlink=-v", *inputs, "-o", "device.o"]
        if self._toolchain.is_cross:
            arguments.append("--cudadevrt=none")  # the locked one has x86 host code
        status, report = Nvcc(self._toolchain, self._work, self._tools.store, self._tools.children).run(arguments)
        if status:
            raise CompileError("\n    ".join(line for line in report.splitlines() if "nvlink info" not in line)[-600:])
        return report

    def _stubs(self, libraries: Sequence[Path], objects: list[str]) -> list[str]:
        """For each x86 library, one for the target with its name, and those of its symbols that the objects use."""
        wanted = self._run("nm", "--undefined-only", "--format=just-symbols", *objects).split()
        for index, library in enumerate(libraries):
            symbols = sorted(defined_symbols(library, wanted))
            (self._work / "stub.s").write_text("".join(f'.globl "{each}"\n"{each}": .word 0\n' for each in symbols))
            naming = ["-Xlinker", "-soname", "-Xlinker", _soname(library)]
            self._run("gcc", "-specs=builtin.specs", "-shared", "-nostdlib", *naming, "stub.s", "-o", f"stub{index}.so")
        return [f"stub{index}.so" for index in range(len(libraries))]

    def _shared_runtime(self) -> list[str]:
        """The oldest runtime that a wheel may meet comes first, so that only what it lacks is linked in."""
        archive = self._run("g++", "-print-file-name=libstdc++.a").strip()
        members = list(filter(_STATELESS.fullmatch, self._run("ar", "t", archive).split()))
        (self._work / _LATER_RUNTIME.name).write_bytes(_LATER_RUNTIME.read_bytes())
        self._run("g++", "-O2", "-fPIC", "-ffunction-sections", "-std=c++17", "-c", _LATER_RUNTIME.name)
        self._run("ar", "x", archive, *members)
        self._run("ar", "rcD", "later.a", f"{_LATER_RUNTIME.stem}.o", *members)
        return ["-nodefaultlibs", "-Wl,--start-group", self._oldest_runtime(), "later.a", "-Wl,--end-group"]

    def _oldest_runtime(self) -> str:
        return str(self._linking.oldest_runtime.install() / "lib/libstdc++.so")

    def _run(self, tool: str, *arguments: str) -> str:
        command = [str(self._toolchain.host.tool(tool)), *arguments]
        status, report = self._tools.children.run(command, cwd=self._work, env=self._toolchain.env)
        if status:
            lines = [line for line in report.splitlines() if not re.search("warning: undefined|in function", line)]
            raise CompileError("\n    ".join(lines)[-600:])
        return report


def _versions_needed(library: Path) -> list[str]:
    with library.open("rb") as file:
        sections: Any = ELFFile(file).iter_sections("SHT_GNU_verneed")
        return sorted(each.name for section in sections for _, listed in section.iter_versions() for each in listed)


def _soname(library: Path) -> str:
    with library.open("rb") as file:
        sections: Any = ELFFile(file).iter_sections("SHT_DYNAMIC")
        return next((tag.soname for section in sections for tag in section.iter_tags("DT_SONAME")), library.name)
