"""Reads the binaries under a folder."""

import os
import re

from strata_kernels.audit.packages import package_named
from strata_kernels.audit.subjects import Subject, is_binary_name, read_libraries
from strata_kernels.audit.text import printable
from strata_kernels.binary import BinaryError, read_binary


def read_folder(path: str) -> Subject:
    """A known package is recognized in its own folder, and in its unzipped wheel."""
    own_name = os.path.basename(os.path.abspath(path))
    package, prefix = package_named(own_name), ""
    infos = [name for name in os.listdir(path) if name.endswith(".dist-info")]
    if len(infos) == 1:
        package = package_named(infos[0].partition("-")[0])
    elif package.modules and own_name == package.modules[0]:
        prefix = own_name
    elif within_cache := re.search(r"(?<=/)strata_caches(/.*)?\Z", os.path.abspath(path)):
        prefix = within_cache[0]
    files = binaries_under(path, prefix)
    return Subject(printable(path), read_libraries(files, package, lambda name: read_binary(files[name])), package)


def binaries_under(folder: str, prefix: str = "") -> dict[str, str]:
    """Their paths, by `prefix` and their names within the folder."""

    def refuse(error: OSError) -> None:
        raise BinaryError(f"{error.filename} cannot be listed: {error.strerror}.")

    walk = os.walk(folder, onerror=refuse)
    paths = (os.path.join(parent, name) for parent, _, names in walk for name in names if is_binary_name(name))
    return {os.path.join(prefix, os.path.relpath(path, folder)): path for path in paths}
