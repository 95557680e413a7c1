"""A small Python package with one Triton kernel, for each build backend."""

import textwrap

from support.projects import Project
from support.sources import COPY

PROJECT = """\
# Its owner's comment.
[project]
name   =   "My.Lib"   # spaced by hand
license = "Apache-2.0"
dynamic = ["version"]
"""
BACKENDS = {
    "setuptools": """
        [build-system]
        requires = ["setuptools>=77"]
        build-backend = "setuptools.build_meta"

        [tool.setuptools.dynamic]
        version = { attr = "my_lib.about.__version__" }
    """,
    "hatchling": """
        [project.optional-dependencies]
        dev = [
            'pytest',  # another comment
        ]

        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"

        [tool.hatch.version]
        path = "lib/my_lib/about.py"

        [tool.hatch.build.targets.wheel]
        packages = ["lib/my_lib"]
    """,
    "cibuildwheel": """
        [build-system]
        requires = ["setuptools>=77"]
        build-backend = "setuptools.build_meta"

        [tool.setuptools]
        dynamic.version = { attr = "my_lib.about.__version__" }
        ext-modules = [{ name = "my_lib._native", sources = ["src/native.c"] }]
        packages.find.where = ["src"]

        [tool.cibuildwheel]
        build = "cp3*-manylinux_x86_64"
    """,
}
NATIVE = """
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native"};
PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
"""
WORKLOAD = """
import torch
from my_lib.kernels import copy
x = torch.zeros(64, device="cuda")
copy[(1,)](x, x, 64, 64)
"""


def write_library(folder, backend="setuptools"):
    root = "lib" if backend == "hatchling" else "src"
    package = folder / root / "my_lib"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("")
    (package / "about.py").write_text('__version__ = "2.3.1"\n')
    (package / "kernels.py").write_text("import triton\nimport triton.language as tl\n" + COPY)
    if backend == "cibuildwheel":
        (folder / "src/native.c").write_text(NATIVE)
    (folder / "pyproject.toml").write_text(PROJECT + textwrap.dedent(BACKENDS[backend]))
    (folder / "workload.py").write_text(WORKLOAD)
    return Project(folder)
