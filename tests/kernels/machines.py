"""The highest level at which this machine can run a cell."""

import importlib.util
import os
import sys
from typing import Any, NamedTuple

import pytest
import torch

import strata_kernels
from strata_build.simulator.card import simulate_card
from strata_build.simulator.gpu import why_not_simulated
from strata_kernels import _launcher
from strata_kernels.format.manifest import Manifest
from strata_kernels.runtime.discovery import SHIPPED, find_installed
from strata_kernels.runtime.driver import Device
from strata_matrix import BUILD_PLATFORM, this_platform

_OBSTACLE = "STRATA_TEST_NO_GPU"  # why no GPU is used. Set it to anything, to simulate on a machine that has one


class Machine(NamedTuple):
    manifest: Manifest
    level: str
    reason: str
    cache: Any = None
    device: torch.device = torch.device("cpu")
    simulator: Any = None

    def why_not(self, op, dtype, marker):
        """Why a test that launches kernels cannot run here."""
        if self.level == "inspected":
            return self.reason
        if marker("gpu") and self.level in ("interpreted", "simulated"):
            return f"needs a GPU: {marker('gpu').args[0]}"
        if self.level != "interpreted":
            return None
        if marker("launcher"):
            return "needs a GPU: the interpreter does not use the launcher"
        if op in ("dequantize", "quant_linear", "quant_matvec"):
            return "needs a GPU: CUDA code cannot be interpreted"
        variants = self.manifest.variants((op or "").removeprefix("packed_").removeprefix("paged_"))
        if helper := marker("op") and marker("op").kwargs.get("through"):
            variants = [*variants, *self.manifest.variants(helper)]
        if dtype == torch.bfloat16 and (op == "conv2d" or any(v.config.get("DOT") == "native" for v in variants)):
            return "needs a GPU: Triton's interpreter gets a bf16 product wrong"
        return None


def best_for(cell):
    installed = find_installed(SHIPPED)
    found = [manifest for manifest in installed.manifests if cell in (None, manifest.cell.name)]
    if len(found) != 1:
        names = ", ".join(manifest.cell.name for manifest in installed.manifests) or "none"
        raise pytest.UsageError(
            str(installed.unreadable.get(cell, "")) or f"--cell must name an installed cell: {names}."
        )
    (manifest,) = found
    if not os.environ.get(_OBSTACLE):
        try:
            return _on_gpu(manifest)
        except _NoGpuError as error:
            os.environ[_OBSTACLE] = str(error)
            os.environ.pop("STRATA_KERNELS_AS", None)
        if _launcher.library_is_loaded("libcuda.so.1"):  # the simulator needs a process that has not opened the driver
            os.execve(sys.executable, sys.orig_argv, os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    return _without_gpu(manifest, os.environ[_OBSTACLE])


def _without_gpu(manifest, obstacle):
    if this_platform() == BUILD_PLATFORM.name and not why_not_simulated(manifest.cell.arch):
        simulator = simulate_card(Device.typical(manifest.cell.arch))
        return Machine(manifest, "simulated", obstacle, _cache_of(manifest), torch.device("cuda", 0), simulator)
    if not importlib.util.find_spec("triton"):
        return Machine(manifest, "inspected", f"{obstacle}, and Triton is not installed")
    from interpreting import InterpretedCache

    return Machine(manifest, "interpreted", obstacle, InterpretedCache(manifest))


def _cache_of(manifest):
    cache = strata_kernels.load(SHIPPED)
    # The arch's other cell may be installed too, and preferred.
    cache.installed = cache.installed._replace(manifests=(manifest,))
    return cache


class _NoGpuError(Exception):
    pass


def _on_gpu(manifest):
    if not torch.cuda.is_available():
        raise _NoGpuError("torch sees no GPU")
    arch = manifest.cell.arch
    numbers = [
        major * 10 + minor for major, minor in map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    ]
    index = numbers.index(arch.number if arch.number in numbers else max(numbers))
    device = torch.device("cuda", index)
    if numbers[index] < arch.number:
        raise _NoGpuError(f"{arch} code cannot run on an sm{numbers[index]} GPU")
    if numbers[index] > arch.number and not arch.triton_target[-1].isdigit():
        raise _NoGpuError(f"{arch.triton_target} code runs on that arch alone")
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        raise _NoGpuError(f"torch cannot run on this GPU ({str(error).splitlines()[0]})") from None

    os.environ["STRATA_KERNELS_AS"] = arch.name
    cache = _cache_of(manifest)
    try:
        selection = cache.selection(device)
    except strata_kernels.StrataError as error:
        raise _NoGpuError(" ".join(str(error).split())) from None
    if reason := next(filter(None, map(selection.why_not, manifest.variants())), None):
        raise _NoGpuError(f"on {selection.device}, {reason}")
    return Machine(manifest, selection.level, f"it runs on {selection.device}", cache, device)
