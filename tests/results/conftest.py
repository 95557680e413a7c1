"""These tests run kernels: on an sm90 GPU if there is one, and otherwise on the simulator."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from strata_build.simulator.card import simulate_card
from strata_build.simulator.gpu import SIMULATED_ARCHS
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for, parse_archs
from support.projects import IS_THOROUGH, strata_build, unpack

HOPPER = arch_for(90)
NEWEST = arch_for(120)  # as on Hopper, and not on Ada, plain Triton rounds fp32 to fp8 once
_TABLE = re.compile(r"^\[\w+\.(\w+).*?(?=^\[|\Z)", re.MULTILINE | re.DOTALL)  # of one kernel
USUAL = "sm60 sm75 sm120"


class Bench:
    """Its methods are called in the test's own process."""

    def __init__(self, has_gpu, folder, usual):
        self.has_gpu = has_gpu
        self.is_thorough = has_gpu or IS_THOROUGH
        self._usual = usual.split()
        self._folder = folder

    def require(self, arch):
        (wanted,) = parse_archs(arch)
        if wanted > HOPPER if self.has_gpu else wanted not in SIMULATED_ARCHS:
            pytest.skip(f"{arch} does not run on {'an sm90 GPU' if self.has_gpu else 'the simulator'}")
        if not self.is_thorough and arch not in self._usual:
            pytest.skip("it is left to `nox -s simulator`")
        return wanted

    def install(self, project, cell, kernels):
        """A wheel with at least those kernels. STRATA_TEST_WHEELS names a folder of whole ones, built elsewhere."""
        arch, _, cuda = cell.partition("-cu")
        self.require(arch)
        wheels = Path(os.environ.get("STRATA_TEST_WHEELS") or self._folder / "dist").absolute()
        pattern = f"{project.name}_{arch}_cu{cuda}-*"
        if not any(wheels.glob(pattern)):
            settings = shutil.copytree(project, self._folder / "project") / "strata.toml"
            settings.write_text(_TABLE.sub(lambda table: table[0] if table[1] in kernels else "", settings.read_text()))
            built = strata_build("wheel", settings.parent, "--arch", arch, "--cuda", cuda, "--out", wheels)
            assert built.status == 0, built.err
        sys.path[:0] = [str(unpack(wheels.glob(pattern), self._folder / "site")), str(project)]

    def start(self, arch):
        """Gives torch, on a card that runs both plain Triton's code and this arch's."""
        wanted = self.require(arch)
        if not self.has_gpu:
            simulator = simulate_card(Device.typical(NEWEST))
            simulator.gpu.arch = wanted  # so that a warp moves as it does there
            simulator.on_event = print
        import torch

        os.environ["STRATA_KERNELS_AS"] = arch
        torch.manual_seed(0)
        torch.set_default_device("cuda")
        return torch


@pytest.fixture(scope="session")
def has_gpu():
    """Asked in another process, since the simulator needs one that has not opened the driver."""
    program = "from strata_kernels.runtime.driver import native_archs; print(*native_archs()[:1])"
    return subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "90"


@pytest.fixture
def bench(has_gpu, tmp_path, request):
    marker = request.node.get_closest_marker("usual")
    return Bench(has_gpu, tmp_path, marker.args[0] if marker else USUAL)
