"""Runs a ptxas."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from strata_kernels.binary.reader import why_wrong_target
from strata_kernels.lowering.interface import Cubin, RefusedError
from strata_kernels.lowering.ptxas import explain_errors, read_resources
from strata_kernels.processes.children import Children, CompileError
from strata_kernels.processes.forking import OUT_OF_MEMORY
from strata_kernels.processes.memory_files import memory_file, path_of

# Other failures may pass, and so are not remembered.
_ABOUT_THE_CODE = re.compile(r"line \d+; |[Rr]egister|too much|Insufficient|Unresolved extern")


def assemble(
    ptxas: Path, ptx: str, target: str, flags: Sequence[str], env: Mapping[str, str], children: Children
) -> Cubin:
    """Raises RefusedError for a fault of the code, and CompileError for any other failure."""
    with memory_file(ptx.encode()) as source, memory_file() as cubin:
        command = [str(ptxas), "-v", *flags, f"--gpu-name={target}", path_of(source), "-o", path_of(cubin)]
        status, report = children.run(command, cwd=Path("/"), env=env, files=(source, cubin))
        if status and _ABOUT_THE_CODE.search(report) and not OUT_OF_MEMORY.search(report):
            raise RefusedError(explain_errors(report, ptx), by_compiler=True)
        if status:
            raise CompileError(f"ptxas: {report[-300:].strip()}")
        if wrong := why_wrong_target(path_of(cubin), target, {"cubin"}):  # ptxas writes what fits, and reports success
            raise CompileError(f"ptxas's output was cut short, or is not what was asked for: it {wrong}")
        return Cubin(cubin.read(), **read_resources(report))
