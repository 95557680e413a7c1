"""Rewrite the arch extras in pyproject.toml. Run it after a change to the matrix or the version."""

import json
import re
from pathlib import Path

from strata_build.wheels.caches import extras
from strata_kernels import __version__
from strata_matrix import CELLS

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"


def toml_list(items: list[str]) -> str:
    return json.dumps(items) if len(items) < 3 else "[\n" + "".join(f'  "{item}",\n' for item in items) + "]"


if __name__ == "__main__":
    lines = "".join(
        f"{name} = {toml_list(pins)}\n" for name, pins in extras("strata-kernels", __version__, CELLS).items()
    )
    PYPROJECT.write_text(
        re.sub(r"(?s)(sync_extras\.py\.\n).*?\n\n", rf"\g<1>{lines}\n", PYPROJECT.read_text(), count=1)
    )
