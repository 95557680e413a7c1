"""Finds an installed package's binaries without importing it."""

import contextlib
import csv
import glob
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec

from strata_kernels.audit.folders import binaries_under
from strata_kernels.audit.packages import Package, normalize, package_named
from strata_kernels.audit.subjects import Subject, is_binary_name, read_libraries
from strata_kernels.audit.text import printable
from strata_kernels.binary import read_binary
from strata_matrix import Version

_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_TORCH_CUDA = re.compile(rb"""^cuda\b[^=\n]*=\s*['"](\d{1,2})\.(\d{1,2})""", re.MULTILINE)


def read_installed(name: str, *, with_optional: bool = True) -> Subject | None:
    """By a distribution's name or a module's; None if there is neither.

    A dotted name, such as sgl_kernel.flash_ops, stands for that part of the package alone.
    """
    if not _NAME.fullmatch(name):
        return None
    package = package_named(name)
    found = _locate(name, package)
    top, dot, _ = name.partition(".")
    if not found and dot and (whole := _locate(top, package_named(top))):
        part = re.compile(re.escape(name.replace("-", "_").replace(".", "/")) + "[./]")
        found = {file: path for file, path in whole[0].items() if part.match(file)}, whole[1]
    if not found:
        return None
    files, version = found
    wanted = [file for file in files if with_optional or package.role(file) != "optional"]
    libraries = read_libraries(wanted, package, lambda file: read_binary(files[file]))
    return Subject(name, libraries, package, version, torch_cuda())


def torch_cuda() -> Version | None:
    """The CUDA version of the torch that `import torch` would load. None if there is no torch, or it has no CUDA."""
    spec = _find_module("torch")
    path = os.path.join(os.path.dirname(spec.origin), "version.py") if spec and spec.origin else ""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        match = _TORCH_CUDA.search(file.read())
    return Version(int(match[1]), int(match[2])) if match else None


def _locate(name: str, package: Package) -> tuple[dict[str, str], str | None] | None:
    """The binaries' paths by their names in the wheel, and the version."""
    specs = list(filter(None, map(_find_module, package.modules or [name.replace("-", "_")])))
    origins = [spec.origin for spec in specs if spec.has_location and spec.origin]
    root, version, record = _find_record(package.distributions or [name])
    # An editable install, or a checkout earlier on the path, is not where the record says.
    if record and all(os.path.relpath(origin, root) in record for origin in origins):
        rows = csv.reader(line for line in record.splitlines() if is_binary_name(line.rsplit(",", 2)[0].strip('"')))
        return {row[0]: os.path.join(root, row[0]) for row in rows}, version

    files = {os.path.basename(origin): origin for origin in origins if is_binary_name(origin)}
    for spec in specs:
        for folder in filter(os.path.isdir, spec.submodule_search_locations or ()):
            files |= binaries_under(folder, spec.name)
    # Any folder on the path has a spec. Without an __init__.py or a binary, it is no install.
    return (files, version) if files or origins else None


def _find_record(distributions: Iterable[str]) -> tuple[str, str | None, str]:
    """Where a distribution is, its version and its RECORD. Importing importlib.metadata takes longer than a verdict."""
    wanted = set(map(normalize, distributions))
    for root in map(os.path.abspath, sys.path):
        for info in glob.glob("*.dist-info", root_dir=root):
            name, _, version = info.removesuffix(".dist-info").rpartition("-")
            if normalize(name) in wanted:
                with contextlib.suppress(OSError), open(os.path.join(root, info, "RECORD"), "rb") as file:
                    return root, printable(version), os.fsdecode(file.read())
    return "", None, ""


def _find_module(name: str) -> ModuleSpec | None:
    # find_spec imports the parent of a dotted name.
    if not name.isidentifier():
        return None
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # it is in sys.modules with no spec, as a test's mock is
        return None
