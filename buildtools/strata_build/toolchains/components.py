"""Locked packages that install themselves into the user's cache, once."""

import fnmatch
import functools
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from filelock import FileLock, Timeout

from strata_build.errors import BuildError
from strata_build.store.folders import toolchains_folder
from strata_matrix import BUILD_PLATFORM, Platform, this_platform

_MARKER = ".complete"
_log = logging.getLogger(__name__)


@functools.cache
def _locks(platform: Platform) -> dict[str, list[dict[str, str]]]:
    return dict(json.loads((resources.files("strata_matrix") / "locks" / f"{platform.name}.json").read_bytes()))


@dataclass(frozen=True)
class Component:
    """One entry of a platform's lock: conda packages, or wheels for the locked Python.

    Its programs run on the build machine. So the lock of another platform holds cross compilers, and its headers.
    """

    name: str
    platform: Platform
    only: tuple[str, ...] = ()  # patterns for the files to take from a wheel that is never imported

    @property
    def packages(self) -> list[dict[str, str]]:
        return _locks(self.platform)[self.name]

    @property
    def is_locked(self) -> bool:
        return self.name in _locks(self.platform)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Known without installing, so a build whose images are all stored downloads nothing."""
        digest = hashlib.sha256("".join([*(package["sha256"] for package in self.packages), *self.only]).encode())
        return f"{self.name}-{digest.hexdigest()[:12]}"

    def version_of(self, package: str) -> str:
        stems = [Path(entry["file"]).name.rsplit("-", 2) for entry in self.packages]
        return next(version for name, version, _ in stems if name == package)

    @property
    def wheel_version(self) -> str:
        return self.packages[0]["requirement"].rpartition("=")[2]

    def install(self) -> Path:
        """The component's folder, installed first if need be."""
        prefix = toolchains_folder() / self.fingerprint
        if _is_complete(prefix):
            return prefix
        if this_platform() != BUILD_PLATFORM.name:
            raise BuildError(
                f"The compilers run on {BUILD_PLATFORM} alone, and this is {this_platform()}. Build there, or under "
                "WSL on Windows, with --platform for the machines that will run the wheels."
            )
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(f"{prefix}.lock")
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                sys.stderr.write(f"Waiting for another job to install {self.name}\n")  # whole, among threads
                held = lock.acquire()
            with held:
                if not _is_complete(prefix):
                    self._install_afresh(prefix)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = getattr(error, "stderr", None) or error
            raise BuildError(
                f"Could not install {self.name} into {prefix.parent}: {str(cause).strip()[-600:]}\n"
                "The first build needs the network and several GB of disk. Run it again, or set "
                "STRATA_BUILD_TOOLCHAINS to another folder."
            ) from error
        return prefix

    def _install_afresh(self, prefix: Path) -> None:
        # conda packages hold their own path, so the folder is filled in place and the marker written last.
        shutil.rmtree(prefix, ignore_errors=True)
        if "requirement" in self.packages[0]:
            self._install_wheels(prefix)
        else:
            request = {"packages": self.packages, "prefix": str(prefix), "cache": str(prefix.parent / "downloads")}
            installer = [sys.executable, "-P", str(Path(__file__).with_name("conda.py")), json.dumps(request)]
            self._run_installer(installer, prefix, os.environ)
        (prefix / _MARKER).write_bytes(os.fsencode(prefix))

    def _install_wheels(self, prefix: Path) -> None:
        python = Component("python", BUILD_PLATFORM).install() / "bin/python"
        prefix.mkdir()
        pins = prefix / "requirements.txt"
        pins.write_text("".join(f"{pin['requirement']} --hash=sha256:{pin['sha256']}\n" for pin in self.packages))
        action = ["download", "--dest"] if self.only else ["install", "--compile", "--no-user", "--target"]
        command = [str(python), "-I", "-m", "pip", *action, str(prefix), "--require-hashes", "--no-deps"]
        command += ["--only-binary=:all:", "--disable-pip-version-check", "--no-cache-dir", "-r", str(pins)]
        if other_python := self.packages[0].get("python"):
            command += ["--python-version", other_python]
        # The user's mirror and certificates apply; their constraints are about other environments.
        env = os.environ | {"PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0"}
        self._run_installer(command, prefix, env)
        for wheel in prefix.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for name in (name for each in self.only for name in fnmatch.filter(archive.namelist(), each)):
                    path = archive.extract(name, prefix)
                    if "/bin/" in name:  # zipfile keeps no modes
                        os.chmod(path, 0o755)
            wheel.unlink()

    def _run_installer(self, command: list[str], prefix: Path, env: Mapping[str, str]) -> None:
        """The user sees one line. The installer's own log is kept for --verbose, and for the error if it fails."""
        print(f"Installing {self.name} into {prefix.parent} (once)", file=sys.stderr, flush=True)
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        _log.debug("The installer of %s said:\n%s%s", self.name, done.stdout, done.stderr)
        done.check_returncode()


def _is_complete(prefix: Path) -> bool:
    marker = prefix / _MARKER
    return marker.is_file() and marker.read_bytes() == os.fsencode(prefix)
