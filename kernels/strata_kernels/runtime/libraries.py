"""Opens a cache's CUDA libraries, after the libraries that they need."""

import ctypes
import importlib.util
import os
from collections.abc import Callable

from strata_kernels import _launcher
from strata_kernels.errors import CacheError, DriverError, MissError, UnsupportedError, install_command
from strata_kernels.format.entries import Library, label, same
from strata_kernels.format.signature import Constants
from strata_kernels.runtime.discovery import find_packaged
from strata_kernels.runtime.kinds import kind_named
from strata_kernels.runtime.selection import Selection
from strata_matrix import Version

# Each hears the name of every library or extension that the program gets.
takers: list[Callable[[str], None]] = []


def find_library(selection: Selection, name: str, defines: Constants) -> Library:
    manifest = selection.manifest
    built = [library for library in manifest.libraries(name) if kind_named(library.kind).is_library]
    if not built and manifest.variants(name):
        raise MissError(
            f"{name} in {manifest.project} is a kernel, not a library. Launch it with cache.kernel({name!r})."
        )
    matching = [
        library
        for library in built
        if all(key in library.defines and same(value, library.defines[key]) for key, value in defines.items())
    ]
    if len(matching) != 1:
        others = matching or built or manifest.libraries()
        choices = ", ".join(each.label for each in others if kind_named(each.kind).is_library) or "none"
        problem = "several builds of" if matching else "no library"
        raise MissError(f"{manifest.project} has {problem} {label(name, defines)}. Name one of: {choices}.")
    (library,) = matching
    if library.left_out:
        raise UnsupportedError(f"{library.label} is not built for {manifest.cell}: {library.left_out}")
    if reason := selection.why_not(library):
        raise UnsupportedError(f"{library.label} from the {manifest.cell} wheel cannot run: {reason}.")
    return library


def prepare_library(selection: Selection, library: Library) -> str:
    """The library's path, once it is checked against its hash and all that it needs is in the process."""
    manifest = selection.manifest
    cuda = selection.cell.cuda
    manifest.read(library.file, library.sha256)
    install = install_command(manifest.project, manifest.cell, version=manifest.version)
    try:
        for package, path in library.packaged:
            spec = importlib.util.find_spec(package)
            if not spec or not spec.submodule_search_locations:
                raise OSError(f"the package {package} is not installed")
            ctypes.CDLL(os.path.join(spec.submodule_search_locations[0], path))
        needed = {soname: open_needed(soname) for soname in library.needed}
    except OSError as error:
        raise CacheError(f"{library.label} lacks a library that it needs: {error}.", command=install) from error
    floor = Version.parse(library.cudart_floor or "0")
    if floor.minor and (cudart := needed.get(f"libcudart.so.{cuda.major}")):
        number = ctypes.c_int()
        cudart.cudaRuntimeGetVersion(ctypes.byref(number))
        if (loaded := Version(number.value // 1000, number.value % 1000 // 10)) < floor:
            raise CacheError(
                f"{library.label} needs cudart {floor}, and this process has {loaded}. Install a torch built for CUDA "
                f'{floor} or later, or without torch run: pip install "{cuda.cudart_package}>={floor}"'
            )
    for taker in takers:
        taker(library.name)
    return os.path.join(manifest.folder, library.file)


def open_needed(soname: str) -> ctypes.CDLL:
    """The copy that is already in the process, then the one from a wheel, then the system's."""
    return ctypes.CDLL((not _launcher.library_is_loaded(soname) and find_packaged(soname)) or soname)


def open_library(selection: Selection, library: Library) -> ctypes.CDLL:
    path = prepare_library(selection, library)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise CacheError(
            f"{library.label} does not load: {error}. Import the package that provides it first."
        ) from error


def load_kernels(selection: Selection, library: Library, opened: ctypes.CDLL) -> None:
    """cudart loads a kernel at its first launch. Every library that we build can be asked to load them all now."""
    if status := _launcher.call_on_device(selection.device.ordinal, opened.strata_preload):
        raise DriverError(f"{library.label} did not load on {selection.device}: CUDA error {status}.")
