"""Errors, as values: each carries its cause, and the command that fixes it."""

from __future__ import annotations


class ExplainedError(Exception):
    """An error that says what went wrong and, where one command fixes it, gives that command.

    Attributes:
        cause: What went wrong, in whole sentences.
        command: A shell command that fixes it, or None.
    """

    def __init__(self, *args: object, command: str | None = None) -> None:
        super().__init__(*args)
        self.cause, self.command = super().__str__(), command
        if command:
            separator = "\n" if "\n" in self.cause else " "
            self.args = (f"{self.cause}{separator}Run: {command}",)


class StrataError(ExplainedError, RuntimeError):
    """The base of every error that the runtime raises on purpose."""


class DriverError(StrataError):
    """There is no driver or no GPU, or a driver call failed."""


class CacheError(StrataError):
    """The wheel that this GPU needs is missing, stale or damaged."""


class ExtensionError(CacheError, ImportError):
    """A declared extension cannot be imported from the installed wheels."""


class LaunchError(StrataError):
    """The arguments were refused before the GPU saw anything."""


class MissError(LaunchError):
    """The cache holds no variant for these arguments."""


class UnsupportedError(MissError):
    """The project left this kernel or variant out of this arch, or it does not fit the GPU."""


class UnknownReleaseError(StrataError):
    """The installed Triton or torch is a release whose internals this strata-kernels does not know."""
