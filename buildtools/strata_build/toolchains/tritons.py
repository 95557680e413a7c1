"""Which Triton compiles a project's kernels, and in which Python its front end and its back end run."""

import base64
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from strata_build.store import digest, key_of
from strata_build.toolchains.compilers import LockedPython
from strata_build.toolchains.components import Component
from strata_matrix import CURRENT_TRITON, LOCKED_TRITONS, PLATFORMS, Platform, Version

Python = tuple[list[str], dict[str, str]]  # a Python, and its environment


@dataclass(frozen=True)
class Triton:
    """A back end: the environment's own, or else a locked one."""

    platform: str
    release: str  # 3.7
    version: str  # 3.7.1
    fingerprint: str
    own_folder: str | None = None  # the folder that holds the package, which only this machine has
    is_locked: bool = True  # so another machine can install the same build

    @classmethod
    def locked(cls, release: str, platform: Platform) -> "Triton":
        component = LockedPython(platform).triton(release)
        return cls(platform.name, release, component.wheel_version, component.fingerprint)

    @property
    def number(self) -> Version:
        return Version.parse(self.release)

    def start(self) -> Python:
        python = LockedPython(PLATFORMS[self.platform])
        if self.own_folder:
            return [sys.executable, "-P"], python.env() | {"PYTHONPATH": self.own_folder}
        return python.command(), python.env(self.release)


@dataclass(frozen=True)
class FrontEndTriton:
    """A front end, with the back end of the same release."""

    back_end: Triton
    fingerprint: str
    in_project: bool  # it runs in the project's Python, where the project's imports work
    first_on_path: Component | None = None

    def start(self) -> Python:
        if not self.in_project:
            return self.back_end.start()
        inherited = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
        path = [*([str(self.first_on_path.install())] if self.first_on_path else []), *inherited]
        return [sys.executable, "-P"], dict(os.environ) | {"PYTHONPATH": os.pathsep.join(path)}


def choose_triton(pin: str | None, platform: Platform, *, use_environment: bool = True) -> FrontEndTriton:
    """The pinned release, or else the environment's, or else the newest locked one."""
    spec = importlib.util.find_spec("triton") if use_environment else None
    own = _installed(Path(spec.origin).parent, platform) if spec and spec.origin else None
    if own and pin in (None, own.back_end.release):
        return own
    locked = Triton.locked(pin or CURRENT_TRITON, platform)
    base = LockedPython(platform)
    python = "{}.{}".format(*sys.version_info)
    is_same_python = base.component.version_of("python").startswith(f"{python}.")
    for_project = Component(f"triton-{locked.release}{'' if is_same_python else f'-python{python}'}", platform)
    # An environment with no Triton is not the one that the kernels' modules were written for.
    if own and for_project.is_locked:
        return FrontEndTriton(locked, locked.fingerprint, True, for_project)
    return FrontEndTriton(locked, locked.fingerprint, False)


@functools.cache
def _installed(package: Path, platform: Platform) -> FrontEndTriton | None:
    text = (package / "__init__.py").read_text(encoding="utf-8")
    if not (found := re.search(r"""__version__ = ['"]((\d+\.\d+)[^'"]*)""", text)):
        return None
    version, release = found.groups()
    sources = key_of(
        [[str(path.relative_to(package)), digest(path.read_bytes())] for path in sorted(package.rglob("*.py"))]
    )
    locked = Triton.locked(release, platform) if release in LOCKED_TRITONS else None
    if locked and locked.version == version and _is_as_published(package, version):
        own = replace(locked, own_folder=str(package.parent))
        return FrontEndTriton(own, key_of(locked.fingerprint, sources), True)
    libraries = [digest(path.read_bytes()) for path in sorted(package.glob("_C/libtriton*"))]
    fingerprint = f"own-triton-{key_of(sources, libraries)[:12]}"
    own = Triton(platform.name, release, version, fingerprint, str(package.parent), is_locked=False)
    return FrontEndTriton(own, own.fingerprint, True)


def _is_as_published(package: Path, version: str) -> bool:
    """A nightly or a fork has another name or version in its metadata, and an edited copy differs from its RECORD."""
    metadata = package.parent / f"triton-{version}.dist-info"
    files = importlib.metadata.Distribution.at(metadata).files if metadata.is_dir() else None
    return bool(files) and all(_is_unchanged(file) for file in files or () if file.parts[0] == package.name)


def _is_unchanged(file: importlib.metadata.PackagePath) -> bool:
    """Sizes stand for the binaries, which take seconds to hash."""
    path = Path(file.locate())
    if not file.hash:
        return True
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    if path.suffix != ".py":
        return True
    found = hashlib.new(file.hash.mode, path.read_bytes()).digest()
    return base64.urlsafe_b64encode(found).decode().rstrip("=") == file.hash.value
