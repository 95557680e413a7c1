"""Compile the launcher with the locked compiler, and put it in the checkout, for running from source."""

import io
import zipfile

from strata_build.compiling.tools import local_tools
from strata_build.execution.lending import PACKAGES
from strata_build.store.files import write_atomically
from strata_build.wheels.runtime import runtime_wheel
from strata_matrix import CELLS

LAUNCHER = "_launcher.abi3.so"

if __name__ == "__main__":
    with local_tools() as tools:
        wheel = zipfile.ZipFile(io.BytesIO(runtime_wheel(CELLS[0].platform, tools).data))
    write_atomically({PACKAGES["strata_kernels"] / LAUNCHER: wheel.read(f"strata_kernels/{LAUNCHER}")})
