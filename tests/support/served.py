"""Runs a script activated, on the stand-in driver: served.py LIBRARY LOG GPU PROJECT SCRIPT [ARGUMENT ...]"""

import runpy
import sys
from pathlib import Path

import torch

import strata_kernels
from strata_kernels.interop.device_queries import answer_as
from strata_kernels.interop.fake_gpu.machine import fake_cuda
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
from support.standin import Machine

library, log, gpu, project, *sys.argv = sys.argv[1:]
Machine(library, log).start(int(gpu))
card = Device.typical(arch_for(int(gpu)))
fake_cuda(torch, card)
answer_as(card)  # in place of a torch that sees the card
if project:  # otherwise a library's import must do it
    strata_kernels.activate(project, "error")
sys.path.insert(0, str(Path(sys.argv[0]).parent))
runpy.run_path(sys.argv[0], run_name="__main__")
