"""What the runtime tells people: errors, each with its cause and the command that fixes it, and details on request."""

from __future__ import annotations

import sys

# An index may hold a stranger's package under any of our names, so only the user can say where the wheels are.
_FROM = "--from DIR_OR_URL"


def log_detail(logger: str, message: str, *values: object) -> None:
    """Importing `logging` would slow start-up, and a program that has not imported it cannot be listening."""
    if logging := sys.modules.get("logging"):
        logging.getLogger(logger).debug(message, *values)


def install_command(project: str, *extras: object, version: str | None = None) -> str:
    """The command that installs or repairs a project's wheels. All advice that names one of our wheels comes from here.

    `extras` are archs, cells or other extras. With none, the command chooses for the machine's GPUs.
    """
    listed = f"[{','.join(map(str, extras))}]" if extras else ""
    pin = f"=={version}" if version else ""
    requirement = f'"{project}{listed}{pin}"' if listed or pin else project
    return f"strata-kernels install {requirement} {_FROM}"


def update_command() -> str:
    """The command that replaces strata-kernels, and its installed arch wheels, with the newest. It needs no GPU."""
    return f"strata-kernels install --update {_FROM}"


class ExplainedError(Exception):
    """An error that says what went wrong and, where one command fixes it, gives that command.

    Attributes:
        cause: What went wrong, in whole sentences.
        command: A shell command that fixes it, or None.
    """

    def __init__(self, *args: object, command: str | None = None) -> None:
        super().__init__(*args)
        self.cause = super().__str__()
        self.command = command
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


class HostTensorError(LaunchError, ValueError):
    """A tensor is in ordinary host memory. Triton raises a ValueError for that."""


class MissError(LaunchError):
    """The cache holds no variant for these arguments."""


class UnsupportedError(MissError):
    """The project left this kernel or variant out of this arch, or it does not fit the GPU."""


class UnknownReleaseError(StrataError):
    """The installed Triton or torch is a release whose internals this strata-kernels does not know."""


class MissWarning(UserWarning):
    """A kernel or an extension is compiled at run time, because no installed wheel holds it."""
