"""Reads tuning files."""

import json
from collections.abc import Iterable
from pathlib import Path

from strata_build.errors import InputError
from strata_build.project.text import read_text
from strata_build.project.validation import validate
from strata_kernels.format.tuning import Winner

SCHEMA = Path(__file__).with_name("tuning.schema.json")


def read_winners(paths: Iterable[Path]) -> list[Winner]:
    winners: list[Winner] = []
    for path in paths:
        try:
            document = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}). Restore it, or delete it and tune again.") from None
        validate(document, SCHEMA, path)
        winners += map(Winner.from_json, document["winners"])
    return winners
