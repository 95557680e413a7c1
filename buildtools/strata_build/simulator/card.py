"""Puts a simulated card into this process, for our runtime, for torch and for Triton."""

import os
import shutil
from typing import Any

from strata_build.simulator import compiling
from strata_build.simulator.driver import Driver
from strata_build.simulator.gpu import Gpu
from strata_build.simulator.options import Options
from strata_build.toolchains import HostCompiler
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu import nvml
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.interop.fake_gpu.storages import Storages
from strata_kernels.interop.import_hooks import when_imported
from strata_kernels.interop.triton.ptx_images import load_ptx
from strata_kernels.runtime.driver import Device
from strata_matrix import BUILD_PLATFORM


def start_driver(card: Device, options: Options) -> Driver:
    """Kernels run on `card`, with the memory of torch's CPU tensors. The caller makes torch and Triton see a GPU."""
    storages = Storages()
    driver = Driver(Gpu(card, options, storages.extents))
    driver.install()
    os.environ["TRITON_LIBCUDA_PATH"] = str(compiling.library_folder())
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):  # plain Triton compiles its launcher
        os.environ["CC"] = str(HostCompiler(BUILD_PLATFORM).tool("gcc"))
    when_imported("torch", storages.watch)
    load_ptx()
    return driver


def simulate_card(card: Device, options: Options = Options()) -> Driver:  # noqa: B008
    """It must come before anything opens the real driver, and cannot be undone."""

    def fake(torch: Any) -> None:
        fake_cuda(torch, card, has_results=True)

    nvml.fakes_machine.append(None)
    when_imported("torch", fake)
    driver = start_driver(card, options)
    answer_as(card)
    return driver
