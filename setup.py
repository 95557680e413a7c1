"""What pyproject.toml cannot say: the launcher, and the files that go outside the packages' own folders."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

import setuptools
from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

LAUNCHER = Path("kernels/strata_kernels/launcher")
START_UP_HOOK = "strata_kernels.pth"


class BuildWithRootFiles(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        shutil.copyfile(START_UP_HOOK, Path(self.build_lib, START_UP_HOOK))
        # With these, an installed strata-build can make the runtime's wheel.
        copies = Path(self.build_lib, "strata_build/_root")
        copies.mkdir(exist_ok=True)
        for name in ("pyproject.toml", "setup.py", "README.md", START_UP_HOOK):
            shutil.copyfile(name, copies / name)


def toolchain() -> dict[str, str]:
    """strata-build names its locked compilers. Any other build, such as cibuildwheel's, says what it found."""
    if locked := os.environ.get("STRATA_TOOLCHAIN"):
        return dict(json.loads(locked))
    found = {"python": platform.python_version(), "setuptools": setuptools.__version__}
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    if shutil.which(compiler[0]):
        banner = subprocess.run([*compiler, "--version"], capture_output=True, text=True).stdout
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
    libraries=["dl", "m"],
    extra_compile_args=["-fvisibility=hidden"],
    py_limited_api=True,
    # A build machine needs no launcher, and may have no C compiler.
    optional=not os.environ.get("STRATA_REQUIRE_LAUNCHER"),
)
setup(ext_modules=[launcher], cmdclass={"build_py": BuildWithRootFiles, "bdist_wheel": RecordToolchain})
