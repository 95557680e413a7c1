"""Looks through a project's files for kernels."""

import os
import re
from pathlib import Path
from typing import NamedTuple

_SKIPPED_FOLDERS = ("build", "dist", "node_modules", "site-packages", "third_party")
_TRITON = re.compile(rb"triton\.jit|torch\.compile")
_LOADER = re.compile(rb"(cpp_extension|tvm_ffi)\b.*\bload(_inline)?\s*\(", re.DOTALL)
_BUILD_FILES = {"CMakeLists.txt": "CMake", "meson.build": "Meson"}
_MAKES_MODULE = re.compile(
    rb"python3?_add_library|_add_module|extension_module|find_package\s*\(\s*(python|torch)", re.I
)
_FRAMEWORK_HEADER = re.compile(rb'include\s*[<"](torch|ATen|c10|tvm)/')


class Survey(NamedTuple):
    has_triton: bool
    loaders: set[str]  # the packages whose `load` or `load_inline` it calls, as pip names them
    cuda_sources: list[str]  # those that need neither torch nor TVM-FFI
    has_setup: bool  # a setup.py that may make an extension with CUDA sources
    other_build: str | None  # "CMake" or "Meson", if that compiles CUDA into a Python module


def survey(folder: Path) -> Survey:
    has_triton = False
    loaders = set()
    sources = []
    has_extension = False
    has_cuda = False
    other_build = None
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _SKIPPED_FOLDERS)
        for path in filter(Path.is_file, (Path(parent, name) for name in sorted(names))):
            if path.suffix == ".py":
                text = path.read_bytes()
                has_triton |= bool(_TRITON.search(text))
                has_extension |= b"CUDAExtension" in text
                if path.name != "setup.py" and (found := _LOADER.search(text)):
                    loaders.add("apache-tvm-ffi" if found[1] == b"tvm_ffi" else "torch")
            elif path.suffix == ".cu":
                has_cuda = True
                if not _FRAMEWORK_HEADER.search(path.read_bytes()):
                    sources.append(path.relative_to(folder).as_posix())
            elif path.name in _BUILD_FILES and _MAKES_MODULE.search(path.read_bytes()):
                other_build = _BUILD_FILES[path.name]
    setup = folder / "setup.py"
    has_setup = setup.is_file() and (has_extension or (has_cuda and b"ext_modules" in setup.read_bytes()))
    return Survey(has_triton, loaders, sources, has_setup, other_build if has_cuda else None)
