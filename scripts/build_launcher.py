"""Compile the launcher with the locked compiler, and put it in the checkout, for running from source."""

from strata_build.store.own_code import PACKAGES
from strata_build.wheels.runtime import LAUNCHER, write_launcher
from strata_matrix import CELLS

if __name__ == "__main__":
    write_launcher(CELLS[0].platform, PACKAGES["strata_kernels"].parent / LAUNCHER)
