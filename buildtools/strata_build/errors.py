"""The two ways in which a build ends badly."""


class InputError(Exception):
    """The project, a recording or the command line is wrong. Exit status 2."""


class BuildError(Exception):
    """The input is well formed, and the build failed. Exit status 1."""
