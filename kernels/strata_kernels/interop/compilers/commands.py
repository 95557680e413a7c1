"""Reads a command of nvcc's or c++'s: what it makes, from what, and with which flags."""

import os
import re
from collections.abc import Iterator, Mapping

from strata_kernels.format.compiler_runs import PRODUCTS
from strata_kernels.format.signature import NotAValueError
from strata_kernels.interop.compilers.options import check_handed_on, read_options
from strata_kernels.interop.extensions.links import words_of
from strata_kernels.interop.extensions.private import NVCC_VARIABLES
from strata_matrix.tuples import NamedTuple

TAKES_FOLDER = ("-I", "-isystem", "-iquote", "-idirafter")
TAKES_FILE = ("-include", "-imacros")
_PRODUCT_OF = {"-cubin": "cubin", "-ptx": "ptx", "-fatbin": "fatbin", "-c": "object", "-dc": "object"}
_SOURCES = (".cu", ".cpp", ".cc", ".cxx", ".c")
# nvcc.profile adds these to its steps.
_PROFILE_VARIABLES = ("INCLUDES", "SYSTEM_INCLUDES", "LIBRARIES", "CUDAFE_FLAGS", "PTXAS_FLAGS", "NVVM_FLAGS")
# They say where things go, or which machine's tools make them. A wheel's libraries share the process's cudart.
_NOT_FLAGS = {
    "",
    "-o",
    "-MD",
    "-MMD",
    "-MP",
    "-MF",
    "-MT",
    "-ccbin",
    "-t",
    "-cudart",
    "-shared",
    "-L",
    "-l",
    "-Xlinker",
}
_LISTS = ("-I", "-isystem", "-include", "-L", "-l")  # nvcc splits their values at commas

Option = tuple[str, str | None]


class Depfile(NamedTuple):
    path: str
    target: str
    has_phony_rules: bool


class Command(NamedTuple):
    tool: str
    product: str
    inputs: list[str]  # these and the other paths are absolute
    options: list[Option]  # those that decide what a compile gives
    libraries: list[str]  # as in `cudart`
    library_folders: list[str]
    output: str
    depfile: Depfile | None
    folder: str  # where it runs

    @property
    def sources(self) -> list[str]:
        return [path for path in self.inputs if not path.endswith(".o")]


def read_command(tool: str, words: list[str], folder: str, env: Mapping[str, str]) -> Command:
    """Raises NotAValueError for one that no wheel could answer."""
    if tool == "nvcc":
        if variable := next(filter(env.get, _PROFILE_VARIABLES), None):
            raise NotAValueError(f"the variable {variable} adds flags to nvcc's steps")
        before, after = (words_of([env.get(name, "")]) for name in NVCC_VARIABLES)
        words = [*before, *words, *after]
    options = list(_split(tool, read_options(tool, words)))
    names = {name for name, _ in options}

    def values(wanted: str) -> list[str]:
        return [value for name, value in options if name == wanted and value]

    def paths(wanted: str) -> list[str]:
        return [os.path.join(folder, value) for value in values(wanted)]

    product = _product(names)
    inputs = paths("")
    _check_inputs(inputs, product, has_language="-x" in names)
    stem = os.path.splitext(os.path.basename(inputs[0]))[0]
    *_, output = ["a.out" if product == "library" else stem + PRODUCTS[product], *values("-o")]
    if output == "-":
        raise NotAValueError("it writes to its standard output")
    depfile = None
    if names & {"-MD", "-MMD"}:
        *_, path = [f"{os.path.splitext(output)[0]}.d", *values("-MF")]
        depfile = Depfile(os.path.join(folder, path), " ".join(values("-MT")) or escaped(output), "-MP" in names)
    kept = [each for each in options if each[0] not in _NOT_FLAGS and each[0] not in _PRODUCT_OF]
    kept += [("-rdc", "true")] if "-dc" in names else []
    # With no link for development, a program names a library's file.
    libraries = [re.sub(r"^:lib(.*?)\.so[\d.]*$", r"\1", name) for name in values("-l")]
    return Command(tool, product, inputs, kept, libraries, paths("-L"), os.path.join(folder, output), depfile, folder)


def escaped(path: str) -> str:
    """For a rule of make's."""
    return re.sub(r"[ #]", r"\\\g<0>", path).replace("$", "$$")


def _split(tool: str, options: list[Option]) -> Iterator[Option]:
    for name, value in options:
        if name.startswith("-X"):
            check_handed_on(name, value or "")
        is_list = tool == "nvcc" and name in _LISTS
        yield from ((name, each) for each in value.split(",")) if value and is_list else [(name, value)]


def _product(names: set[str]) -> str:
    products = {product for name, product in _PRODUCT_OF.items() if name in names}
    if len(products) > 1 or not (products or "-shared" in names):
        raise NotAValueError("it makes no object, cubin, fatbin, PTX or shared library")
    return products.pop() if products else "library"


def _check_inputs(inputs: list[str], product: str, *, has_language: bool) -> None:
    if not inputs or (len(inputs) > 1 and (product != "library" or has_language)):
        raise NotAValueError(f"it has {len(inputs)} input files")
    for path in inputs:
        if not path.endswith((*_SOURCES, ".o") if product == "library" else _SOURCES):
            raise NotAValueError(f"its input {os.path.basename(path)} is neither a source nor an object to link")
        if not os.path.isfile(path):
            raise NotAValueError(f"there is no file {os.path.basename(path)}")
