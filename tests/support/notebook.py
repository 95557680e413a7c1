"""Runs a notebook's cells as IPython would, in this process: their source is in no file."""

import contextlib
import io
import json
import linecache
import shlex
from pathlib import Path

from strata_kernels.cli import main

OLD_CARD = Path(__file__).parents[2] / "examples/live/old_card.ipynb"


def run_notebook(path):
    """Gives what it printed. The cell that installs strata-kernels is left out."""
    scope = {"__name__": "__main__"}
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        for number, text in enumerate(cell for cell in cells if "%pip" not in cell):
            name = f"<cell {number}>"
            linecache.cache[name] = len(text), None, text.splitlines(True), name
            if text.startswith("!strata-kernels "):
                main(shlex.split(text)[1:])
            else:
                exec(compile(text, name, "exec"), scope)
    return out.getvalue()
