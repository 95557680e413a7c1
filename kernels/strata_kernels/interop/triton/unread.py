"""The constexprs that cannot change a kernel's code, so that one image serves all their values."""

from collections.abc import Callable
from typing import Any

from strata_kernels.format.entries import OPTIONS
from strata_kernels.interop.triton.identity import Identity
from strata_kernels.interop.triton.syntax import Syntax, read_syntax


def unread_constexprs(kernel: Any, identity: Identity, read: Callable[[str], Syntax] = read_syntax) -> list[str]:
    """Those that its body never names. A proved identity rules out the other ways to reach a local, as by `locals`."""
    if identity.unproved or getattr(kernel, "_repr", None):  # a `repr` may name the image after any of them
        return []
    syntax = read(kernel.src)
    named = {*syntax.read, *syntax.assigned, *OPTIONS}  # `name += 1` reads it too
    return [param.name for param in kernel.params if param.is_constexpr and param.name not in named]
