"""Run the locked actionlint, with the locked shellcheck, on the workflows or on the files named."""

import subprocess
import sys

from strata_build.toolchains import Component
from strata_matrix import CELLS

if __name__ == "__main__":
    programs = Component("actionlint", CELLS[0].platform).install() / "bin"
    command = [programs / "actionlint", f"-shellcheck={programs / 'shellcheck'}", "-pyflakes=", *sys.argv[1:]]
    sys.exit(subprocess.run(command).returncode)
