"""A GPU's answers for a sample of the forms, kept for machines that have no GPU.

On an sm90 GPU, `python -m support.instructions.answers` in tests/ writes them again.
"""

import random
from pathlib import Path

import numpy as np

from support.instructions.cases import FAMILIES
from support.instructions.kernels import THREADS, through_the_driver
from support.instructions.values import inputs_for

_FILE = Path(__file__).with_name("answers.npz")
_FORMS_OF_A_FAMILY = 24


def read_answers(family):
    """Each kept case of the family, with its inputs and the GPU's results."""
    with np.load(_FILE) as kept:
        cases = {case.name: case for case in FAMILIES[family] if case.name in kept}
        return [(case, *np.split(kept[name], [len(case.sources)])) for name, case in cases.items()]


def write_answers():
    rows = {}
    for family in FAMILIES.values():
        cases = list({case.name: case for case in family if case.target == "sm_90"}.values())
        for case in random.Random(1).sample(cases, min(len(cases), _FORMS_OF_A_FAMILY)):
            inputs = inputs_for(case, THREADS)
            rows[case.name] = np.concatenate([inputs, through_the_driver(case, inputs)])
    np.savez_compressed(_FILE, **rows)


if __name__ == "__main__":
    write_answers()
