"""The cell's ptxas, with its cubins kept in the store."""

from collections.abc import Callable

from strata_build.store import Entry, Store, digest, key_of
from strata_build.toolchains import CudaToolchain
from strata_kernels.lowering import assembling
from strata_kernels.lowering.interface import Cubin, RefusedError
from strata_kernels.processes.children import Children

Assemble = Callable[[bytes, str, list[str], CudaToolchain], Entry]


def stored_cubin(
    ptx: str, target: str, flags: list[str], toolchain: CudaToolchain, store: Store, run: Assemble
) -> Cubin:
    """Raises RefusedError."""
    key = key_of("cubin", toolchain.fingerprint, target, flags, digest(ptx.encode()))
    entry = store.produce(key, lambda: run(ptx.encode(), target, flags, toolchain))
    if "error" in entry.facts:
        raise RefusedError(entry.facts["error"], by_compiler=True)
    return Cubin(entry.data, **entry.facts)


def assemble(ptx: bytes, target: str, flags: list[str], toolchain: CudaToolchain, children: Children) -> Entry:
    try:
        cubin = assembling.assemble(toolchain.assembler(), ptx.decode(), target, flags, toolchain.env, children)
    except RefusedError as refused:
        return Entry({"error": refused.reason})
    figures = cubin._asdict()
    return Entry(figures, figures.pop("data"))
