"""How to call each locked compiler, with nothing of the caller's environment leaking in."""

import functools
import hashlib
import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from strata_build.errors import InputError
from strata_build.toolchains.components import Component
from strata_matrix import BUILD_PLATFORM, Cell, Platform, Version

_TOOLS = "cuda-nvcc-tools"  # the package that holds nvcc and ptxas
_LATER_TOOLS = ("ptxas", "nvlink")  # nvlink takes no cubin that is newer than itself


def clean_env() -> dict[str, str]:
    """CPATH, NVCC_APPEND_FLAGS, TRITON_* and the like would change an image without changing its key."""
    return {"PATH": os.defpath, "LC_ALL": "C.UTF-8", "TZ": "UTC", "SOURCE_DATE_EPOCH": "315532800"}


@dataclass(frozen=True)
class HostCompiler:
    """It runs on the build machine, and makes code for `platform`."""

    platform: Platform

    @property
    def component(self) -> Component:
        return Component("host", self.platform)

    @property
    def version(self) -> str:
        return self.component.version_of(f"gcc_impl_{self.platform.conda_subdir}")

    def tool(self, name: str) -> Path:
        return self.component.install() / "bin" / f"{self.platform.host_triple}-{name}"

    def write_specs(self, path: Path) -> None:
        """gcc's built-in link rules. conda's own add an RPATH into the toolchain's folder."""
        path.write_bytes(subprocess.run([self.tool("gcc"), "-dumpspecs"], check=True, capture_output=True).stdout)


@dataclass(frozen=True)
class LockedPython:
    """The Python that runs Triton and setuptools, so that their output does not depend on the user's."""

    platform: Platform

    @property
    def component(self) -> Component:
        return Component("python", self.platform)

    def command(self) -> list[str]:
        return [str(self.component.install() / "bin/python"), "-s", "-P"]

    def triton(self, version: str) -> Component:
        return Component(f"triton-{version}", self.platform)

    def env(self, triton: str | None = None) -> dict[str, str]:
        env = clean_env() | {"PYTHONHASHSEED": "0"}
        return env | {"PYTHONPATH": str(self.triton(triton).install())} if triton else env


@dataclass(frozen=True)
class CudaToolchain:
    platform: Platform  # that its host code is for
    cuda: Version  # the cell's, which names its locked components
    version: Version  # nvcc's: another only where the user brings their own
    release: str  # as nvcc prints it: 12.9.86
    fingerprint: str
    own_home: Path | None = None
    later_ptxas: Component | None = None  # in place of CUDA's own, which has more faults

    @property
    def ptxas_release(self) -> str:
        return self.later_ptxas.wheel_version if self.later_ptxas else self.release

    @property
    def ptxas_version(self) -> Version:
        return Version.parse(self.ptxas_release)

    @property
    def host(self) -> HostCompiler:
        return HostCompiler(self.platform)

    @property
    def home(self) -> Path:
        return self.own_home or Component(f"cuda-{self.cuda}", BUILD_PLATFORM).install()

    @property
    def env(self) -> dict[str, str]:
        return clean_env()

    def tool(self, name: str) -> Path:
        if self.later_ptxas and name in _LATER_TOOLS:
            return self.later_ptxas.install() / _in_wheel(name, self.cuda)
        return self.home / "bin" / name

    def assembler(self) -> Path:
        """The same release as `tool("ptxas")`, without installing the rest of CUDA."""
        if self.own_home or self.later_ptxas:
            return self.tool("ptxas")
        file = _in_wheel("ptxas", self.cuda)
        return Component(f"ptxas-{self.cuda}", BUILD_PLATFORM, (file,)).install() / file

    def nvcc_command(self) -> list[str]:
        # CUDA's headers are the same on every Linux.
        crossing = ["--target-directory", BUILD_PLATFORM.cuda_target] if self.is_cross else []
        return [str(self.tool("nvcc")), "-ccbin", str(self.host.tool("g++")), *crossing]

    @property
    def is_cross(self) -> bool:
        return self.platform != BUILD_PLATFORM

    def for_host(self, platform: Platform) -> "CudaToolchain":
        return replace(self, platform=platform)

    @property
    def library_headers(self) -> Component:
        """Those of cuBLAS, cuRAND and the like, without the libraries themselves."""
        return Component(f"headers-{self.cuda}", BUILD_PLATFORM)

    def include_folders(self) -> list[Path]:
        own = self.target_folder() / "include"
        return [own, own / "cccl", self.target_folder("headers") / "include"]

    def target_folder(self, library: str | None = None) -> Path:
        """The folder with `include` and `lib`, of CUDA itself or of a library that is locked apart from it."""
        home = Component(f"{library}-{self.cuda}", BUILD_PLATFORM).install() if library else None
        folder = (home or self.home) / "targets" / BUILD_PLATFORM.cuda_target
        return folder if folder.is_dir() else self.home


def cuda_toolchain(cell: Cell) -> CudaToolchain:
    """The cell's locked CUDA, or the user's own where STRATA_BUILD_CUDA12_HOME or its twin names one."""
    variable = f"STRATA_BUILD_CUDA{cell.cuda.major}_HOME"
    if not (home := os.environ.get(variable)):
        return _locked_cuda(cell)
    own = _own_cuda(variable, Path(home).expanduser().absolute(), cell)
    if own.version.major != cell.cuda.major or own.version < cell.arch.first_cuda:
        raise InputError(
            f"{variable} holds CUDA {own.version}, and {cell} needs {cell.driver_floor} or a later "
            f"{cell.cuda.major}.x. Point it at one, or unset it to use the locked toolchain."
        )
    return own


def _in_wheel(tool: str, cuda: Version) -> str:
    folder = "cuda_nvcc" if cuda.major == 12 else f"cu{cuda.major}"
    return f"nvidia/{folder}/bin/{tool}"


@functools.cache
def _locked_cuda(cell: Cell) -> CudaToolchain:
    version = cell.cuda.version
    locked = Component(f"cuda-{version}", BUILD_PLATFORM)
    files = tuple(_in_wheel(name, version) for name in _LATER_TOOLS)
    ptxas = Component(f"ptxas-{cell.cuda.ptxas}", BUILD_PLATFORM, files) if cell.cuda.ptxas != version else None
    fingerprint = f"{locked.fingerprint}, {ptxas.fingerprint}" if ptxas else locked.fingerprint
    return CudaToolchain(BUILD_PLATFORM, version, version, locked.version_of(_TOOLS), fingerprint, later_ptxas=ptxas)


@functools.cache
def _own_cuda(variable: str, home: Path, cell: Cell) -> CudaToolchain:
    try:
        banner = subprocess.run([home / "bin/nvcc", "--version"], capture_output=True, text=True).stdout
        digest = hashlib.sha256(banner.encode() + (home / "bin/ptxas").read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(
            f"{variable} must name a CUDA folder with bin/nvcc and bin/ptxas, but: {error}. Correct it or unset it."
        ) from error
    if not (release := re.search(r", V((\d+\.\d+)\.\d+)", banner)):
        raise InputError(f"{variable}: {home}/bin/nvcc did not print its version. Correct the variable or unset it.")
    return CudaToolchain(
        BUILD_PLATFORM, cell.cuda.version, Version.parse(release[2]), release[1], f"own-cuda-{digest[:12]}", home
    )
