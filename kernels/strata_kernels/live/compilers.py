"""The compiler driver's `Compilers` for a live compile: the program's own Triton and ptxas."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from strata_kernels.errors import StrataError
from strata_kernels.format.entries import AppliedLowering
from strata_kernels.live.helpers import Helpers
from strata_kernels.live.installation import VOLTA_VARIABLE
from strata_kernels.lowering.assembling import assemble
from strata_kernels.lowering.interface import (
    BackEndJob,
    BackEndOutput,
    Cubin,
    LoweredPtx,
    RefusedError,
    Releases,
    raise_failure,
)
from strata_kernels.lowering.model import Task
from strata_kernels.lowering.ptxas import NO_FUSION, safety_flags
from strata_kernels.lowering.slow_paths import without_slow_paths
from strata_kernels.processes.job_servers import NoServerError
from strata_kernels.runtime import driver
from strata_matrix import CELLS, Arch, Cell, Version


class LiveCompilers:
    """For one arch."""

    def __init__(self, helpers: Helpers, arch: Arch, ptxas: Path, release: str) -> None:
        self._helpers = helpers
        self._arch = arch
        self._ptxas = ptxas
        self._lowered = ""
        self.replayed_on: LiveCompilers | None = None  # those of the real GPU, if it stands in for this arch
        self._older = helpers.installation.older_triton if arch.matmul_triton else None
        older = _release_in(self._older, str(arch.matmul_triton)) if self._older else None
        self.releases = Releases(sys.modules["triton"].__version__, older, Version.parse(release), release)
        self.lacked_older = False  # a kernel would have been faster with the older back end

    def run_back_end(self, job: BackEndJob, *, older: bool) -> BackEndOutput:
        if not (folder := self._older if older else self._helpers.installation.triton):
            self.lacked_older = True
            raise RefusedError("needs an older Triton's back end", by_compiler=True)
        message = {"job": asdict(job)}
        pool = self._helpers.pools[folder]
        try:
            return BackEndOutput.from_answer(self._helpers.once([folder, message], lambda: pool.run(message)))
        except NoServerError as error:
            if not older:
                raise
            cause = str(error).splitlines()[-1]
            raise StrataError(
                f"The Triton that {VOLTA_VARIABLE} names cannot run: {cause} Install it with this Python."
            ) from None

    def lower_ptx(self, ptx: str, lowerings: Sequence[str], task: Task) -> LoweredPtx:
        """In a helper, since the program's threads would only take turns at it."""
        message = {"ptx": ptx, "lowerings": lowerings, "task": task}
        pool = self._helpers.pools[self._helpers.installation.triton]
        raise_failure(answer := self._helpers.once(message, lambda: pool.run(message)))
        self._lowered = answer["text"]
        return LoweredPtx(self._lowered, list(map(AppliedLowering._make, answer["lowerings"])), answer["opcodes"])

    def assemble(self, ptx: str, target: str, flags: list[str]) -> Cubin:
        if ptx is self._lowered:
            if self.replayed_on:
                self._helpers.ahead(lambda: self.assemble_for_replay(ptx, fuses=NO_FUSION not in flags))
            if usual := without_slow_paths(ptx):  # the driver counts its spills, if the whole has many
                self._helpers.ahead(lambda: self._assemble(usual, target, flags))
        return self._assemble(ptx, target, flags)

    def assemble_for_replay(self, ptx: str, *, fuses: bool) -> bytes | None:
        """The driver would assemble one image at a time, and again in each process that has no disk for its cache."""
        if not (real := self.replayed_on):
            return None
        flags = [] if fuses else [NO_FUSION]
        flags += safety_flags(Version.parse(real.releases.ptxas), flags)
        try:
            return real._assemble(ptx, f"sm_{real._arch.number}", flags).data
        except RefusedError:
            return None

    def _assemble(self, ptx: str, target: str, flags: list[str]) -> Cubin:
        helpers = self._helpers
        job = str(self._ptxas), ptx, target, flags
        return helpers.once(job, lambda: assemble(self._ptxas, ptx, target, flags, helpers.env, helpers.children))


def compilers_for(helpers: Helpers, arch: Arch) -> tuple[Cell, LiveCompilers] | None:
    """With the ptxas that Triton would use, unless only another of its own suits this arch and driver."""
    bundled = Path(helpers.installation.triton, "backends/nvidia/bin")
    chosen = sys.modules["triton.backends.nvidia.compiler"].get_ptxas(arch.number).path
    for ptxas in (Path(chosen), bundled / "ptxas", bundled / "ptxas-blackwell"):
        if (release := helpers.release_of(ptxas)) and (version := Version.parse(release)) >= arch.first_cuda:
            for cell in CELLS:
                if cell.arch == arch and cell.cuda.major == version.major <= driver.driver_version().major:
                    return cell, LiveCompilers(helpers, arch, ptxas, release)
    return None


def _release_in(folder: str, wanted: str) -> str:
    home = Path(folder).parent
    for metadata in home.glob(f"triton-{wanted}.*.dist-info"):
        return metadata.stem.removeprefix("triton-")
    raise StrataError(
        f"{VOLTA_VARIABLE} names {home}, which has no Triton {wanted}. Unset it, or install that there.",
        command=f'pip install --no-deps --target "{home}" "triton=={wanted}.*"',
    )
