"""What pyproject.toml cannot say: the launcher, and the files that go outside the packages' own folders."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import setuptools
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

LAUNCHER = Path("kernels/strata_kernels/launcher")
START_UP_HOOK = "strata_kernels.pth"
COMPILER = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
HOST = sysconfig.get_platform()
# Elsewhere there is no locked compiler to fall back on, and `audit` is of use without a launcher.
SUPPORTED = HOST == "linux-x86_64"
# strata-build has compiled it already, perhaps for another platform.
COMPILED = os.environ.get("STRATA_LAUNCHER")


def can_compile() -> bool:
    """A slim image may have no compiler, or one with no headers for Python or for the C library."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n")
        command = [*COMPILER, "-shared", f"-I{sysconfig.get_path('include')}", "probe.c", "-o", "probe.so"]
        return (
            bool(shutil.which(COMPILER[0])) and not subprocess.run(command, cwd=folder, capture_output=True).returncode
        )


NEEDS_LOCKED_COMPILER = SUPPORTED and not COMPILED and not can_compile()
if NEEDS_LOCKED_COMPILER:
    sys.path[:0] = [os.path.abspath(folder) for folder in ("matrix", "kernels", "buildtools")]


class BuildLauncher(build_ext):
    def get_ext_filename(self, name: str) -> str:
        usual = super().get_ext_filename(name)
        return str(Path(usual).with_name(Path(COMPILED).name)) if COMPILED else usual

    def build_extension(self, extension: Extension) -> None:
        if COMPILED:
            self.mkpath(os.path.dirname(target := self.get_ext_fullpath(extension.name)))
            shutil.copyfile(COMPILED, target)
            return
        if not NEEDS_LOCKED_COMPILER:
            super().build_extension(extension)
            return
        from strata_build.wheels.runtime import write_launcher
        from strata_kernels.errors import ExplainedError
        from strata_matrix import PLATFORMS

        try:
            write_launcher(PLATFORMS[HOST], Path(self.get_ext_fullpath(extension.name)))
        except ExplainedError as error:
            sys.exit(f"error: {error}\nOr install a C compiler and Python's headers, and the download is not needed.")


class BuildWithRootFiles(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        shutil.copyfile(START_UP_HOOK, Path(self.build_lib, START_UP_HOOK))
        # Python 3.15 and later call this in place of the .pth file's line, which 3.18 ignores (PEP 829).
        line = Path(START_UP_HOOK).read_text(encoding="utf-8")
        Path(self.build_lib, "_strata_kernels_start.py").write_bytes(
            f'"PYTEST_DONT_REWRITE"\ndef start():\n    {line}'.encode()
        )
        Path(self.build_lib, START_UP_HOOK).with_suffix(".start").write_bytes(b"_strata_kernels_start:start\n")
        # With these, an installed strata-build can make the runtime's wheel.
        copies = Path(self.build_lib, "strata_build/_root")
        for name in ("pyproject.toml", "setup.py", "README.md", START_UP_HOOK, ".github/workflows/kernels.yml"):
            (copies / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(name, copies / name)


def toolchain() -> dict[str, str]:
    """strata-build names its locked compilers. Any other build, such as cibuildwheel's, says what it found."""
    if locked := os.environ.get("STRATA_TOOLCHAIN"):
        return dict(json.loads(locked))
    found = {"python": platform.python_version(), "setuptools": setuptools.__version__}
    if NEEDS_LOCKED_COMPILER:
        from strata_build.wheels.provenance import host_toolchain
        from strata_matrix import PLATFORMS

        found["host"] = host_toolchain(PLATFORMS[HOST])["host"]
    elif shutil.which(COMPILER[0]):
        banner = subprocess.run([*COMPILER, "--version"], capture_output=True, text=True).stdout
        found["host"] = banner.partition("\n")[0]
    return found


class RecordToolchain(bdist_wheel):
    def write_wheelfile(self, wheelfile_base: str, *args: Any, **kwargs: Any) -> None:
        super().write_wheelfile(wheelfile_base, *args, **kwargs)
        record = {"format": 1, "toolchain": toolchain()}
        Path(wheelfile_base, "toolchain.json").write_text(json.dumps(record, indent=2) + "\n")


launcher = Extension(
    "strata_kernels._launcher",
    sources=sorted(map(str, LAUNCHER.glob("*.c"))),
    depends=[str(LAUNCHER / "launcher.h")],
    libraries=[] if os.name == "nt" else ["dl", "m"],
    extra_compile_args=["/std:c11"] if os.name == "nt" else ["-fvisibility=hidden", "-fsigned-char"],
    py_limited_api=True,
    optional=not SUPPORTED,
)
project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
setup(
    ext_modules=[launcher],
    cmdclass={"build_ext": BuildLauncher, "build_py": BuildWithRootFiles, "bdist_wheel": RecordToolchain},
    # pip installs these for the build alone.
    setup_requires=[*project["dependencies"], *project["optional-dependencies"]["build"]] * NEEDS_LOCKED_COMPILER,
)
