"""The setup.py of a wheel that holds data alone. What differs between wheels is in wheel.json, so it stays text."""

import json
import shutil
from pathlib import Path
from typing import Any

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

SPEC = json.loads(Path("wheel.json").read_bytes())


class CopyData(build):
    def run(self) -> None:
        shutil.copytree("data", self.build_lib, dirs_exist_ok=True)


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", SPEC["platform"]

    def write_wheelfile(self, wheelfile_base: str, *args: Any, **kwargs: Any) -> None:
        super().write_wheelfile(wheelfile_base, *args, **kwargs)
        record = {"format": 1, "toolchain": SPEC["toolchain"]}
        Path(wheelfile_base, "toolchain.json").write_text(json.dumps(record, indent=2) + "\n")


class DataDistribution(Distribution):
    def has_pure_modules(self) -> bool:
        return True

    def has_ext_modules(self) -> bool:
        return bool(SPEC["platform"] != "any")


if __name__ == "__main__":
    commands = {"build": CopyData, "bdist_wheel": ForAnyPython}
    setup(**SPEC["metadata"], packages=[], distclass=DataDistribution, cmdclass=commands)
