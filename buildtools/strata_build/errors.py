"""The two ways in which a build ends badly."""

from strata_kernels.errors import ExplainedError


class InputError(ExplainedError):
    """The project, a recording or the command line is wrong. Exit status 2."""


class BuildError(ExplainedError):
    """The input is well formed, and the build failed. Exit status 1."""
