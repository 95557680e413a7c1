"""The build machine's side: projects, compilers, gates and wheels."""

import strata_kernels  # noqa: F401  (it keeps our old module names importable too)
