"""The setup.py of a wheel that holds data alone. What differs between wheels is in wheel.json, so it stays text."""

import json
import shutil
from pathlib import Path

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


class DataDistribution(Distribution):
    def has_pure_modules(self) -> bool:
        return True

    def has_ext_modules(self) -> bool:
        return bool(SPEC["platform"] != "any")


if __name__ == "__main__":
    commands = {"build": CopyData, "bdist_wheel": ForAnyPython}
    setup(**SPEC["metadata"], packages=[], distclass=DataDistribution, cmdclass=commands)
