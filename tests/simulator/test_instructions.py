"""The simulator's instructions, beside the references that need no GPU. tests/gpu compares them with a real one.

Each test takes a seeded sample of the forms, or all of them in `nox -s simulator`.
"""

import random

import numpy as np
import pytest

from strata_build.simulator.card import simulate_card
from strata_build.simulator.errors import UnknownPtxError
from strata_build.simulator.instructions.model import Modifiers, NotThisFormError
from strata_build.simulator.instructions.table import ROWS
from strata_kernels.runtime.driver import Device
from strata_matrix import arch_for
from support.instructions.answers import read_answers
from support.instructions.cases import CASES, FAMILIES
from support.instructions.exact import exact_values, is_defined
from support.instructions.folding import folded
from support.instructions.kernels import THREADS, compile_together, forms_in, ptx_of, simulated, through_the_driver
from support.instructions.values import disagreement, inputs_for, numbers_of
from support.projects import IS_THOROUGH
from support.ptx_kernels import kernel_around

# What no case can show in one thread's results. Whole kernels use them, in this folder and in tests/results.
WITHOUT_CASES = {"_print", "_assert", "_trap", "_share_registers"}
WITHOUT_CASES |= {"_arrive_after_copies", "_load_tile", "_store_tile", "_bulk_groups", "_replace_field", "_publish_map"}
# ptxas negates a subtrahend of -2**31, and rounds 0.5 + 2**-53 to 0. The manual says otherwise.
MISFOLDED = {"sub.sat.s32", "cvt.rni.s32.f64"}


def sample(cases, count):
    if not IS_THOROUGH:
        cases = random.Random(0).sample(cases, min(count, len(cases)))
    compile_together(map(ptx_of, cases))
    return cases


def takes(row, form):
    modifiers = Modifiers(form)
    try:
        row(modifiers)
    except NotThisFormError:
        return False
    return not modifiers.left


def test_every_case_is_known_and_every_row_has_a_case():
    forms = {form for case in CASES for form in forms_in(ptx_of(case))}
    used = {row for names, row in ROWS for form in forms if form.opcode.split(".")[0] in names and takes(row, form)}
    assert {row.__name__ for _, row in ROWS if row not in used} == WITHOUT_CASES


@pytest.mark.parametrize(
    "instruction",
    ["wgmma.fence.sync.aligned", "add.rna.f32 %r0, %r0, %r0", "add.s32.oob %r0, %r0, %r0", "add.s32 %r0, %r0"],
)
def test_any_other_form_is_refused_by_name(instruction):
    with pytest.raises(UnknownPtxError, match=f"the instruction {instruction.split()[0]}"):
        forms_in(kernel_around(f"{instruction};", 1))


@pytest.mark.parametrize("family", ["integers", "bits", "floats", "comparisons", "conversions"])
def test_forms_give_what_ptxas_computes_from_constants(family):
    found = []
    cases = sample([case for case in FAMILIES[family] if case.target == "sm_90" and case.name not in MISFOLDED], 25)
    drawn = [inputs_for(case, 64) for case in cases]
    for case, inputs, (theirs, is_computed) in zip(cases, drawn, folded(cases, drawn), strict=True):
        if is_computed.any():
            found.append(disagreement(case, inputs, simulated(case, inputs), theirs, is_computed))
    print(f"ptxas answered for {len(found)} forms of {family}")
    assert len(found) >= 3
    assert not any(found), "\n".join(filter(None, found))


@pytest.mark.parametrize("family", FAMILIES)
def test_forms_give_what_a_gpu_did(family):
    kept = read_answers(family)
    compile_together(ptx_of(case) for case, _, _ in kept)
    found = [disagreement(case, inputs, simulated(case, inputs), answers) for case, inputs, answers in kept]
    assert found
    assert not any(found), "\n".join(filter(None, found))


@pytest.mark.parametrize(
    ("name", "sources", "answer"),
    [
        ("mul.rn.ftz.f32", [0x00FFFFFF, 0xBF000000], 0x80000000),
        ("mul.rn.ftz.f16", [0xB800, 0x07FF], 0x8000),
        ("fma.rp.ftz.f32", [0x3F000000, 0x80FFFFFF, 0x00FFFFFF], 0),
        ("rcp.approx.ftz.f64", [0x7FF0000000000001], 0),
        ("cvt.rna.satfinite.tf32.f32", [0x7F800001], 0x7F7FE000),
    ],
)
def test_rare_values_give_what_an_h200_did(name, sources, answer):
    case = next(case for case in CASES if case.name == name)
    inputs = np.array(sources, np.uint64)[:, None].repeat(THREADS, 1)
    assert simulated(case, inputs)[0, 0] == answer


def test_ieee_forms_round_as_mpfr_does():
    cases = sample(list(filter(is_defined, CASES)), 60)
    print(f"MPFR answered for {len(cases)} forms")
    for case in cases:
        inputs = inputs_for(case, 2048)
        ours = numbers_of(simulated(case, inputs)[0], case.results[0])
        exact = exact_values(case, inputs)
        np.testing.assert_array_equal(ours, exact, case.name)
        np.testing.assert_array_equal(np.signbit(ours[exact == 0]), np.signbit(exact[exact == 0]), case.name)


@pytest.mark.isolated
def test_a_program_that_calls_the_driver_itself_gets_the_same():
    simulate_card(Device.typical(arch_for(89)))
    case = next(case for case in CASES if case.name == "add.s32")
    inputs = inputs_for(case, 256)
    np.testing.assert_array_equal(through_the_driver(case, inputs)[0], inputs.sum(0) % 2**32)
