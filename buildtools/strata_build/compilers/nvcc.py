"""Runs nvcc's steps one by one, as `nvcc --dryrun` lists them.

That lets a build keep paths out of the PTX, keep ptxas's known faults out of the code, and assemble the same PTX
only once.
"""

import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from strata_build.compilers.faults import with_remedies
from strata_build.store import Entry, Store, digest, key_of
from strata_build.store.folders import toolchains_folder
from strata_build.toolchains import CudaToolchain
from strata_kernels.binary import BinaryError, read_binary
from strata_kernels.lowering.ptxas import safety_flags
from strata_kernels.processes.children import Children, CompileError

TOOLCHAINS_ALIAS = "/toolchains"  # what `__FILE__` and line tables say in place of the folder


class Nvcc:
    """It works in `work`, and leaves its PTX in `kept` there, and what each preprocessor read in a `.d` file."""

    def __init__(
        self, toolchain: CudaToolchain, work: Path, store: Store, children: Children, outside: Sequence[str] = ()
    ) -> None:
        self._toolchain = toolchain
        self._work = work
        self._store = store
        self._children = children
        self._env = toolchain.env
        # What to call each folder of this machine. `outside` has those of headers that are named by their whole paths.
        self.aliases = {folder: f"headers{index}" for index, folder in enumerate(outside) if folder != "/"}
        self.aliases |= {str(each): TOOLCHAINS_ALIAS for each in (toolchains_folder(), toolchains_folder().resolve())}
        self.unassembled: tuple[str, list[str]] | None = None

    def run(self, arguments: list[str], *, stops_at_ptxas: bool = False) -> tuple[int, str]:
        """The exit status and all output. If it stops at ptxas, it keeps the PTX and ptxas's flags."""
        (self._work / "kept").mkdir()
        command = [*self._toolchain.nvcc_command(), "--dryrun", "--keep", "--keep-dir=kept", *arguments]
        status, listing = self._children.run(command, cwd=self._work, env=self._env)
        if status:
            return status, listing
        report = ""
        for index, step in enumerate(re.findall(r"^#\$ (.*)", listing, re.MULTILINE)):
            if setting := re.fullmatch(r"(\w+)=(.*)", step):
                self._env[setting[1]] = setting[2].strip()
                continue
            # The names of anonymous namespaces hash this path.
            step = re.sub(r'(--orig_src_file_name ("[^"]*") --orig_src_path_name) "[^"]*"', r"\1 \2", step)
            # For Arm, nvcc gives device code an unsigned char whatever the host compiler is told.
            step = step.replace(" --unsigned_chars", "")
            if " -E " in step or re.search(r' -c -x c(\+\+)? .* "folder0/[^"]*" -o ', step):  # or is given no CUDA
                step += f" -MD -MF {index}.d"
            if step.startswith("ptxas ") and stops_at_ptxas:
                words = shlex.split(step)[1:-2]  # the last two name the output
                ptx = next(word for word in words if word.endswith(".ptx"))
                flags = [word for word in words if word not in (ptx, "-v", "-m64") and not word.startswith("-arch=")]
                self.unassembled = self._read_ptx(self._work / ptx), flags
                break
            status, output = self._assemble(step) if step.startswith("ptxas ") else self._shell(step)
            report += output
            if status:
                return status, report
        return 0, report

    def _shell(self, step: str) -> tuple[int, str]:
        tool = step.partition(" ")[0]
        if tool in ("ptxas", "nvlink"):
            step = shlex.quote(str(self._toolchain.tool(tool))) + step.removeprefix(tool)
        if tool == "rm":  # of files that --keep may never have made
            return 0, ""
        return self._children.run(["/bin/sh", "-c", f"exec {step}"], cwd=self._work, env=self._env, name="nvcc")

    def _assemble(self, step: str) -> tuple[int, str]:
        words = shlex.split(step)
        ptx = self._work / next(word for word in words if word.endswith(".ptx"))
        cubin = self._work / words[words.index("-o") + 1]
        text = self.public_ptx(ptx)
        step = " ".join([step, *safety_flags(self._toolchain.ptxas_version, words)])
        ptx.write_text(text, encoding="utf-8")  # the fatbin's PTX is read from there too

        def make() -> Entry:
            status, report = self._shell(step)
            if status:
                return Entry({"status": status, "report": report, "transient": True})
            _check_whole(cubin)
            return Entry({"status": 0, "report": report}, cubin.read_bytes())

        entry = self._store.produce(
            key_of("device code", self._toolchain.fingerprint, step, digest(text.encode())), make
        )
        cubin.write_bytes(entry.data)
        return entry.facts["status"], entry.facts["report"]

    def public_ptx(self, path: Path) -> str:
        return with_remedies(self._read_ptx(path), self._toolchain)

    def _read_ptx(self, path: Path) -> str:
        text = re.sub(r"(?m)^\s*\.file\s.*", self._without_paths, path.read_text(encoding="utf-8"))
        return _without_folder_in_debug_info(text, self._work) if ".debug_info" in text else text

    def _without_paths(self, line: re.Match[str]) -> str:
        text = line[0].replace(f"{self._work}/", "")
        for folder in sorted(self.aliases, key=len, reverse=True):
            text = text.replace(f'"{folder}/', f'"{self.aliases[folder]}/')
        return text


def _without_folder_in_debug_info(ptx: str, folder: Path) -> str:
    """With -G, the PTX spells the working folder out as bytes. Offsets count them, so as many must take their place."""
    spelled = os.fsencode(folder)
    pattern = r"(?:,\s*|\s+\.b8\s+)".join(map(str, spelled))
    return re.sub(rf"\b{pattern}\b", ",".join(map(str, b".".ljust(len(spelled), b"/"))), ptx)


def _check_whole(cubin: Path) -> None:
    """On a full disk, ptxas writes what fits and reports success."""
    try:
        read_binary(cubin)
    except BinaryError:
        raise CompileError(f"ptxas's output was cut short. Free some space in {tempfile.gettempdir()}") from None
