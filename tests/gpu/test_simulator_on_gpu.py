"""Each form of an instruction that an sm90 GPU can run gives the same there as on the simulator."""

import pytest

from support.instructions.cases import FAMILIES
from support.instructions.kernels import compile_together, ptx_of, simulated, through_the_driver
from support.instructions.values import disagreement, inputs_for

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize("family", FAMILIES)
def test_the_simulator_agrees_with_the_gpu(family):
    import torch

    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    cases = [case for case in FAMILIES[family] if case.target == "sm_90"]
    compile_together(map(ptx_of, cases))
    found = []
    for case in cases:
        inputs = inputs_for(case, 16384)
        found.append(disagreement(case, inputs, simulated(case, inputs), through_the_driver(case, inputs)))
    assert not any(found), "\n".join(filter(None, found))
