"""Which build of an extension fits a process's torch, Python and TVM-FFI, and why the others don't."""

import importlib.machinery
import re
import sys
from collections.abc import Sequence

from strata_kernels.errors import MissError, UnsupportedError, install_command
from strata_kernels.format.entries import Library
from strata_kernels.runtime.extensions.torch_builds import install_release
from strata_kernels.runtime.selection import Selection
from strata_matrix import find_cell
from strata_matrix.tuples import NamedTuple


class Torch(NamedTuple):
    version: str  # 2.13.0+cu126
    commit: str
    cuda: str | None


class Host(NamedTuple):
    """What an extension would be loaded into."""

    python: str  # "3.12", or "3.13t" if it is free-threaded
    torch: Torch | None
    tvm_ffi: str | None

    @classmethod
    def of_process(cls) -> "Host":
        torch, tvm_ffi = sys.modules.get("torch"), sys.modules.get("tvm_ffi")
        threads = "t" if re.search(r"\dt-", importlib.machinery.EXTENSION_SUFFIXES[0]) else ""
        found = Torch(str(torch.__version__), torch.version.git_version, torch.version.cuda) if torch else None
        return cls("{}.{}".format(*sys.version_info) + threads, found, tvm_ffi.__version__ if tvm_ffi else None)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])[:3]))


def fits_python(build: Library, python: str) -> bool:
    is_stable = build.python.endswith("+") and not python.endswith("t")
    return build.python in ("", python) or (is_stable and numbers(python) >= numbers(build.python))


def fits_torch(build: Library, torch: Torch | None) -> bool:
    if not (build.torch and torch):
        return not build.torch
    if build.torch_commit:
        return (build.torch, build.torch_commit) == (torch.version.partition("+")[0], torch.commit)
    return numbers(torch.version) >= numbers(build.torch)


def choose_build(selection: Selection, builds: Sequence[Library], host: Host) -> Library:
    """`builds` are those of one extension. Raises MissError, with the command that fixes it."""
    manifest, cell = selection.manifest, selection.cell
    what = f"{builds[0].name} in the {cell} wheel of {manifest.project}"
    if not (built := [build for build in builds if not build.left_out]):
        raise UnsupportedError(f"{builds[0].name} is not built for {cell}: {builds[0].left_out}")
    if not (for_torch := [build for build in built if fits_torch(build, host.torch)]):
        raise _wrong_torch(what, built, selection, host.torch)
    build = next((build for build in for_torch if fits_python(build, host.python)), None)
    if not build:
        pythons = " or ".join(dict.fromkeys(build.python for build in for_torch))
        raise MissError(
            f"{what} is built for Python {pythons}, and this is Python {host.python}. Use that Python, or build for "
            "this one.",
            command=f"strata-build wheel . --arch {cell.arch} --python {host.python}",
        )
    if build.tvm_ffi and not _is_compatible(host.tvm_ffi, build.tvm_ffi):
        raise MissError(
            f"{what} is built for TVM-FFI {build.tvm_ffi}, and this process has {host.tvm_ffi or 'none'}.",
            command=f'pip install "apache-tvm-ffi~={build.tvm_ffi}"',
        )
    if reason := selection.why_not(build):
        raise UnsupportedError(f"{what} cannot run: {reason}.")
    if build.torch and host.torch and (error := _wrong_cuda(what, build, selection, host.torch)):
        raise error
    return build


def _is_compatible(installed: str | None, built: str) -> bool:
    return bool(installed and numbers(installed) >= numbers(built) and numbers(installed)[:2] == numbers(built)[:2])


def _wrong_torch(what: str, built: Sequence[Library], selection: Selection, torch: Torch | None) -> MissError:
    releases = sorted({build.torch for build in built}, key=numbers)
    later = "" if built[0].torch_commit else " or later"
    has = f"torch {torch.version}" if torch else "no torch"
    wanted = releases[-1]
    if torch and torch.version.partition("+")[0] in releases:
        wanted = torch.version.partition("+")[0]
        has = f"a torch {torch.version} that was built from another commit ({torch.commit[:12]}) than the official one"
    return MissError(
        f"{what} is built for torch {' or '.join(releases)}{later}, and this process has {has}. Install that torch, or "
        "add this one to `torch` in the project's settings and build again.",
        command=install_release(wanted, selection.cell.cuda),
    )


def _wrong_cuda(what: str, build: Library, selection: Selection, torch: Torch) -> MissError | None:
    cell, manifest = selection.cell, selection.manifest
    major = numbers(torch.cuda)[0] if torch.cuda else None
    # A replay is a test, on a GPU whose torch may be of another CUDA than the replayed arch needs.
    if not build.needed or major == cell.cuda.major or (major and selection.replayed and not build.takes_cuda_types):
        return None
    has = f"CUDA {major}" if major else "no CUDA"
    cause = f"{what} needs a torch for CUDA {cell.cuda.major}, and torch {torch.version} is for {has}."
    if major and (other := find_cell(f"{cell.arch}-cu{major}")):
        return MissError(cause, command=install_command(manifest.project, other, version=manifest.version))
    release = torch.version.partition("+")[0]
    last = cell.cuda.last_torch
    has_no_such_build = last and numbers(release)[:2] > last
    return MissError(cause, command=install_release(build.torch if has_no_such_build else release, cell.cuda))
