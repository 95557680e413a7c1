"""Changes to Triton and torch: made only to a release that we know, and kept in a list so that they can be undone."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

from strata_kernels import __version__
from strata_kernels.errors import UnknownReleaseError, update_command
from strata_kernels.interop.import_hooks import when_imported
from strata_matrix import KNOWN_RELEASES, Version

_OVERRIDE = "STRATA_KERNELS_ALLOW_UNKNOWN"


def release_of(package: Any) -> Version:
    return Version.parse(package.__version__)


def is_supported(package: Any) -> bool:
    known = KNOWN_RELEASES[package.__name__]
    is_listed = Version.parse(known["supported_from"]) <= release_of(package) <= Version.parse(known["newest"])
    return is_listed or os.environ.get(_OVERRIDE) == "1"


def check_release(package: Any) -> None:
    if is_supported(package):
        return
    name = package.__name__
    found = release_of(package)
    oldest, supported, newest = (
        Version.parse(KNOWN_RELEASES[name][key]) for key in ("oldest", "supported_from", "newest")
    )
    support = f"strata-kernels {__version__} supports {name} {supported} to {newest}, and this is {name} {found}."
    if oldest <= found < supported:
        warnings.warn(f"{support} It is not tested with that release.", stacklevel=1)
        return
    raise UnknownReleaseError(
        f"{support} It relies on internals that change between releases. Set {_OVERRIDE}=1 to try this one anyway.",
        command=update_command() if found > newest else f'pip install "{name}>={supported}"',
    )


class Patches:
    """Changes that are undone together."""

    def __init__(self) -> None:
        self.undone = False
        self._reversals: list[Callable[[], object]] = []

    def apply_to(self, package: str, apply: Callable[[Any], None]) -> None:
        """Calls `apply` with the package: now if it is imported, and otherwise as soon as it is."""

        def checked(module: Any) -> None:
            if not self.undone:
                check_release(module)
                apply(module)

        try:
            when_imported(package, checked)
        except UnknownReleaseError:
            self.undo()  # the caller never gets hold of them
            raise

    def after_import(self, module: str, apply: Callable[[Any], object]) -> None:
        """As `apply_to`, for a part of a package whose release is checked elsewhere."""
        when_imported(module, lambda imported: self.undone or apply(imported))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is called in the function's place, with the function itself as its first argument."""
        original = getattr(owner, name)
        self.set(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

    def make_instead(self, owner: Any, name: str, make: Callable[..., Any]) -> None:
        """For a class that is written in C. Calling it calls `make`, and `isinstance` still knows the real one."""
        real = getattr(owner, name)
        methods = {
            "__call__": staticmethod(make),
            "__instancecheck__": real.__instancecheck__,
            "__subclasscheck__": real.__subclasscheck__,
        }
        self.set(owner, name, type(name, (type,), methods)(name, (), {}))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """If another library patches the same name later, undoing leaves that library's patch in place."""
        before = dict(vars(owner))

        def reverse() -> None:
            if vars(owner).get(name) is value:
                setattr(owner, name, before[name]) if name in before else delattr(owner, name)

        setattr(owner, name, value)
        self.on_undo(reverse)

    def on_undo(self, reverse: Callable[[], object]) -> None:
        self._reversals.append(reverse)

    def undo(self) -> None:
        self.undone = True
        while self._reversals:
            self._reversals.pop()()
