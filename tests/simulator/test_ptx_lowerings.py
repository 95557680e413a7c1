"""Each lowering of PTX gives what the instructions that it replaces do. Both run on the simulator."""

import tomllib
from pathlib import Path

import pytest

from strata_kernels import lowering
from strata_kernels.lowering.model import Task
from strata_kernels.lowering.table import LOWERINGS
from strata_matrix import arch_for
from support.instructions.cases import CASES, forms
from support.instructions.kernels import compile_together, ptx_of, simulated
from support.instructions.values import disagreement, inputs_for

PASCAL = Task((), 60, arch_for(60).features, 64, stages=1, pieces=1, unrolled=1, exact=False, ieee_by_default=False)
# Code that the faults of ptxas touch
CHAINS = [
    *forms("max.s32", "<T>, b, T", "{ .reg .b32 a, b; neg.s32 a, s32; max.s32 b, s32, a; {} }"),
    *forms("add.s16x2", "b, T, a", "{ .reg .b32 a, b; mov.b32 a, 0x30005; {} and.b32 <b32>, b, 0xffff; }"),
    *forms("and.b16", "b, a, 0x3a5", "{ .reg .b16 a, b; cvt.rn.f16.f32 a, f32; {} mov.b32 <b32>, {b, b16}; }"),
]
OF_PTX = [name for name, each in LOWERINGS.items() if each.stage == "ptx" and name != "wgmma-waits"]


@pytest.mark.parametrize("name", OF_PTX)
def test_it_changes_no_result(name):
    def lowered(ptx):
        return (rewritten := LOWERINGS[name].rewrite(ptx, PASCAL)) and rewritten.text

    cases = [*CASES, *CHAINS]
    if name == "plain-atomics":  # Triton has none of 16 bits in shared memory, so it refuses them
        cases = [case for case in cases if not ("shared" in case.name and "16" in case.name)]
    changed = [case for case in cases if lowered(ptx_of(case))]
    compile_together(ptx for case in changed for ptx in (ptx_of(case), lowered(ptx_of(case))))
    found = []
    for case in changed:
        inputs = inputs_for(case, 16384)
        found.append(disagreement(case, inputs, simulated(case, inputs, lowered), simulated(case, inputs)))
    assert changed
    assert not any(found), "\n".join(filter(None, found))


def test_every_lowering_has_a_fault_that_can_be_planted():
    faults = tomllib.loads(Path(__file__).with_name("planted_faults.toml").read_text())
    assert list(faults) == list(LOWERINGS)
    for name, fault in faults.items():
        assert Path(lowering.__file__).parent.joinpath(fault["file"]).read_text().count(fault["old"]) == 1, name
