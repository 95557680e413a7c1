"""Test an installed runtime wheel where there is no GPU, no torch and none of the build's dependencies."""

import importlib
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import strata_kernels


def main() -> None:
    wheel = metadata.distribution("strata-kernels")
    assert Path(strata_kernels.__file__) == wheel.locate_file("strata_kernels/__init__.py"), "a checkout was imported"
    assert wheel.version == strata_kernels.__version__
    assert json.loads(wheel.read_text("toolchain.json") or "")["toolchain"]["host"]
    assert str(importlib.import_module("strata_kernels._launcher").__file__).endswith(".abi3.so")
    for name in strata_kernels.__all__:
        getattr(strata_kernels, name)
    assert not {"torch", "triton", "strata_build"}.intersection(sys.modules)
    try:
        strata_kernels.load("not-installed").preload()
    except strata_kernels.StrataError as error:
        print(f"With no cell: {error}")
    else:
        raise AssertionError("a cache that is not installed was loaded")
    command = [Path(sys.executable).with_name("strata-kernels"), "doctor", "--arch", "sm75", "--driver", "12.4"]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert "strata-kernels[sm75" in doctor.stdout, doctor.stdout + doctor.stderr


if __name__ == "__main__":
    main()
