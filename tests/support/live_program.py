"""Programs in processes of their own, activated on the stand-in driver with no compiler."""

import os
import subprocess
import sys
import textwrap

_START = """
import logging, sys
import strata_kernels
from support.standin import Machine, Tensor
Machine(sys.argv[1], sys.argv[2]).start(int(sys.argv[3]))
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("strata_kernels.live.compiling").setLevel("DEBUG")
strata_kernels.activate()
import triton
from live_kernels import *
"""


def start_program(machine, folder, program, gpu=75, **env):
    command = [sys.executable, "-B", "-c", _START + textwrap.dedent(program), machine.library, machine.log, str(gpu)]
    env = os.environ | {"PATH": "", "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])} | env
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def output_of(process):
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


def run_program(machine, folder, program, gpu=75, **env):
    return output_of(start_program(machine, folder, program, gpu, **env))
