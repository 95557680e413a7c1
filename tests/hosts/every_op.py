"""Calls each op once, and then `check` on its first case."""

import itertools
import sys

import torch

from strata_kernels import ops
from strata_kernels.cli import main
from strata_kernels.ops import _self_check


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype, device="cuda")


ops.rms_norm(zeros(4, 128), (128,), zeros(128), 1e-6)
ops.linear(zeros(64, 64), zeros(64, 64))
ops.attention(*[zeros(1, 2, 128, 64)] * 3)
ops.quant_matvec(zeros(1, 256), zeros(16, 144, dtype=torch.uint8), "Q4_K")
ops.nvfp4_linear(zeros(64, 64), zeros(64, 32, dtype=torch.uint8), zeros(64, 4, dtype=torch.float8_e4m3fn), 1.0)
ops.int8_linear(zeros(64, 64), zeros(64, 64, dtype=torch.int8), zeros(64, dtype=torch.float32))
ops.quant_linear(zeros(64, 256), zeros(16, 210, dtype=torch.uint8), "Q6_K")
ops.conv2d(ops.group_norm(zeros(1, 64, 8, 8), 4), zeros(64, 64, 1, 1))

cases = _self_check._cases
_self_check._cases = lambda dtype: itertools.islice(cases(dtype), 1)
sys.exit(main(["check", "--json"]))
