"""What pyproject.toml cannot say: the launcher, and the files that go outside the packages' own folders."""

import os
import shutil
from pathlib import Path

from setuptools import Extension, setup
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
setup(ext_modules=[launcher], cmdclass={"build_py": BuildWithRootFiles})
