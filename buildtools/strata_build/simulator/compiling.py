"""Compiles the simulator's native code with the locked gcc, and keeps it in the store.

An instruction's form becomes one function, which works on a whole warp with the CPU's vector units. A kernel is then
a list of those functions, so a new kernel compiles only the forms that no earlier one had.
"""

import atexit
import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

from strata_build.errors import BuildError
from strata_build.simulator.instructions.model import Form
from strata_build.simulator.instructions.table import semantics_of
from strata_build.store import Entry, Store, digest, key_of
from strata_build.store.folders import store_folder
from strata_build.toolchains import HostCompiler, clean_env
from strata_matrix import BUILD_PLATFORM

DRIVER = "libcuda.so.1"
_NATIVE = Path(__file__).with_name("native")
_ENGINE_SOURCE = "".join(f'#include "{name}.cpp"\n' for name in ("barriers", "blocks", "checks", "grids", "printing"))
_DRIVER_SOURCE = '#include "libcuda.cpp"\n', f"-Wl,-soname,{DRIVER}"
_FLAGS = (
    *("-std=c++20", "-O3", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-plt", "-s", "-pthread"),
    *("-fno-strict-aliasing", "-fwrapv", "-frounding-math", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"),
    *("-static-libstdc++", "-static-libgcc", "-Wl,--exclude-libs,ALL", "-Wl,--as-needed"),
)
_PRELUDE = '#include "bulk_copies.h"\n#include "warp_matrices.h"\nusing namespace strata;\n'
_lock = threading.Lock()
_addresses: dict[Form, int] = {}
_loaded: dict[str, ctypes.CDLL] = {}  # by their keys in the store


@functools.cache
def engine() -> ctypes.CDLL:
    return _load(_built(_ENGINE_SOURCE), "engine.so", ctypes.RTLD_GLOBAL)


@functools.cache
def driver() -> ctypes.CDLL:
    """From now on, whoever opens the CUDA driver gets this."""
    return _load(_built(*_DRIVER_SOURCE), DRIVER)


def prepare() -> None:
    """Compiles the engine and the driver into the store, and loads neither."""
    _built(_ENGINE_SOURCE)
    _built(*_DRIVER_SOURCE)


def functions_of(forms: Iterable[Form]) -> dict[Form, int]:
    """The address of each one's native code."""
    engine()
    with _lock:
        new = {form: semantics_of(form).code for form in set(forms) - _addresses.keys()}
        libraries = {code: _library_with(code) for code in new.values()}
        if missing := sorted(code for code, library in libraries.items() if not library):
            libraries |= dict.fromkeys(missing, _compile_functions(missing))
        for form, code in new.items():
            _addresses[form] = ctypes.cast(getattr(libraries[code], _name_of(code)), ctypes.c_void_p).value or 0
    return _addresses


def _name_of(code: str) -> str:
    return f"run_{digest(code.encode())[:32]}"


def _compile_functions(codes: Sequence[str]) -> ctypes.CDLL:
    """Together, since starting the compiler takes longer than most of them do."""
    head = 'extern "C" __attribute__((visibility("default"))) void {}(Warp &warp, const Op &op, u32 mask)'
    source = _PRELUDE + "".join(f"{head.format(_name_of(code))} {{\n{code}\n}}\n" for code in codes)
    key = key_of(_fingerprint(), source)
    library = _loaded[key] = _load(_built(source), f"{key}.so")
    for code in codes:
        _store().put(key_of(_fingerprint(), "function", code), Entry({"library": key}))
    return library


def _library_with(code: str) -> ctypes.CDLL | None:
    if not (entry := _store().get(key_of(_fingerprint(), "function", code))):
        return None
    key = entry.facts["library"]
    if key not in _loaded and (library := _store().get(key)):
        _loaded[key] = _load(library.data, f"{key}.so")
    return _loaded.get(key)


def _built(source: str, *flags: str) -> bytes:
    key = key_of(_fingerprint(), source, *flags)
    if entry := _store().get(key):
        return entry.data
    with tempfile.TemporaryDirectory(prefix="strata-") as folder:
        output = Path(folder, "library.so")
        command = [str(HostCompiler(BUILD_PLATFORM).tool("g++")), *_FLAGS, *flags, f"-I{_NATIVE}", "-xc++", "-"]
        done = subprocess.run([*command, "-o", output], input=source, env=clean_env(), capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"gcc could not compile the simulator:\n{done.stderr[:2000]}")
        data = output.read_bytes()
    _store().put(key, Entry({}, data))
    return data


def _load(data: bytes, name: str, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    path = library_folder() / name
    path.write_bytes(data)
    library = ctypes.CDLL(str(path), mode)
    if name != DRIVER:  # which Triton's own launcher links against
        path.unlink()
    return library


def library_folder() -> Path:
    return _folder_of(os.getpid())


@functools.cache
def _folder_of(process: int) -> Path:
    """A forked process has its own, and leaves its parent's alone."""
    folder = tempfile.mkdtemp(prefix="strata-")
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == process else None)
    return Path(folder)


def _store() -> Store:
    return Store(store_folder())


@functools.cache
def _fingerprint() -> str:
    """Machines may share a store, and the code is for this one's processor."""
    features = re.findall(r"^flags.*", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)[:1]
    sources = [digest(path.read_bytes()) for path in sorted(_NATIVE.iterdir())]
    return key_of(HostCompiler(BUILD_PLATFORM).component.fingerprint, _FLAGS, features, sources)
