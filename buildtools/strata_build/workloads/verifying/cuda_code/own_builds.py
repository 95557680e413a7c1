"""Compiles a project's declared libraries and extensions with the machine's own tools, as its author would."""

import inspect
import itertools
import os
import re
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from strata_kernels.format.entries import label
from strata_kernels.format.signature import Json
from strata_kernels.interop.toolkit import Toolkit
from strata_matrix import Arch

if TYPE_CHECKING:
    from strata_build.project import Project


def recipes_of(project: "Project", arch: Arch) -> dict[str, Json]:
    """By each build's label. They are plain data, since the workload's Python may lack our dependencies."""
    from strata_build.compilers.objects import INCLUDE
    from strata_build.project.declarations import macro_header
    from strata_build.project.fields import combinations
    from strata_kernels.format.flags import without_arch

    recipes = {}
    for table in (*project.libraries, *project.extensions):
        is_extension = table in project.extensions
        for defines in combinations(table.defines):
            flags, specific = without_arch(table.flags_for(arch, defines))
            target = arch.triton_target if table.arch_specific or arch.number in specific else f"sm_{arch.number}"
            ours = {} if is_extension else {"STRATA_ARCH": arch.number * 10, "STRATA_SHARED_LIMIT": arch.shared_limit}
            folders = [project.folder, *(place.path for place in table.include), INCLUDE]
            recipes[table.name if is_extension else label(table.name, defines)] = {
                "name": table.name,
                "is_extension": is_extension,
                "sources": [str((project.folder / source).absolute()) for source in table.sources],
                "include": [str(folder.absolute()) for folder in folders],
                "macros": macro_header(ours | defines),
                "std": [f"-std={table.std}"] if table.std else [],
                "flags": flags,
                "arch": f"-arch={target}",
                "host_flags": list(table.host_flags),
                "link": [
                    *(f"-l{name}" for name in table.nvidia_libraries),
                    *(str(place.path) for place in table.packaged_libraries),
                ],
            }
    return recipes


def build(recipe: Json, library: Path) -> str:
    """Both runs with the machine's compiles share the library."""
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _compile_and_link(recipe, Path(scratch)).replace(library)
    return str(library)


def _compile_and_link(recipe: Json, folder: Path) -> Path:
    toolkit = Toolkit.of_machine("", None)
    nvcc, host = toolkit.real["bin/nvcc"], toolkit.real["bin/c++"] or ["c++"]
    (macros := folder / "macros.h").write_text(recipe["macros"], encoding="utf-8")
    (preload := folder / "preload.cpp").write_text('extern "C" int strata_preload() { return 0; }', encoding="utf-8")
    torchs = _torchs_flags(recipe["name"]) if recipe["is_extension"] else _Flags([], [], [], [])
    common = ["-O3", *torchs.common, "-include", str(macros), *(f"-I{each}" for each in recipe["include"])]
    std = recipe["std"] or torchs.std

    def compiled(index: int, source: str) -> str:
        if source.endswith(".cu"):
            command = [*nvcc, "-Xcompiler=-fPIC", *std, *torchs.device, *recipe["flags"], recipe["arch"]]
        else:
            language = ["-x", "c"] if source.endswith(".c") else std
            command = [*host, "-fPIC", *language, f"-isystem{toolkit.home}/include", *recipe["host_flags"]]
        subprocess.run([*command, *common, "-c", source, "-o", folder / f"{index}.o"], check=True)
        return str(folder / f"{index}.o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, itertools.count(), [*recipe["sources"], str(preload)]))
    link = [flag for each in recipe["link"] for flag in ([each] if each[0] == "-" else ["-Xlinker", each])]
    output = folder / "library.so"
    subprocess.run([*nvcc, "-shared", recipe["arch"], *objects, *link, *torchs.link, "-o", output], check=True)
    return output


class _Flags(NamedTuple):
    std: list[str]
    common: list[str]
    device: list[str]
    link: list[str]


def _torchs_flags(name: str) -> _Flags:
    """Those of its own builder, which cannot link relocatable device code."""
    from torch.utils import cpp_extension

    std = re.findall(r"'(-std=c\+\+\d+)'", inspect.getsource(cpp_extension))[:1]
    common = [f"-DTORCH_EXTENSION_NAME={name.rpartition('.')[2]}", "-DTORCH_API_INCLUDE_EXTENSION_H", "-DNDEBUG"]
    folders = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    common += [flag for folder in folders for flag in ("-isystem", folder)]
    libraries = ["c10", "c10_cuda", "torch", "torch_cpu", "torch_cuda", "torch_python"]
    link = [f"-L{cpp_extension.TORCH_LIB_PATH}", *(f"-l{each}" for each in libraries)]
    return _Flags(std, common, cpp_extension.COMMON_NVCC_FLAGS, link)
