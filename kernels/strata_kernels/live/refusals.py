"""The error for a kernel that its card cannot run. Code that catches Triton's own errors catches it too."""

import functools
import linecache
from typing import TYPE_CHECKING, Any

from triton.runtime.errors import OutOfResources, PTXASError

from strata_kernels.errors import UnsupportedError
from strata_kernels.live.compilers import compilers_for
from strata_kernels.live.compiling import request_for
from strata_kernels.live.entries import Refusal
from strata_kernels.live.wanted import Wanted
from strata_kernels.lowering.gates import MAX_THREADS
from strata_kernels.lowering.interface import RefusedError
from strata_kernels.lowering.refusals import line_at_fault, oldest_arch_for

if TYPE_CHECKING:
    from strata_kernels.live.images import Live


class _Worded(UnsupportedError):
    """It has our words, and the attributes of the error of Triton's that it stands for."""

    def __init__(self, cause: str, attributes: dict[str, Any]) -> None:
        BaseException.__init__(self, cause)
        vars(self).update(attributes, cause=cause, command=None)

    def __str__(self) -> str:
        return self.cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, vars(self))


class TooLargeError(_Worded, OutOfResources):  # type: ignore[misc]
    pass


class UncompilableError(_Worded, PTXASError):  # type: ignore[misc]
    pass


def error_for(live: "Live", wanted: Wanted, without: str, refusal: Refusal) -> UnsupportedError:
    arch = live.arch_on(wanted.device)
    compiling = live.compiling
    found = compilers_for(compiling.helpers, arch)
    assert found, "a refusal for want of a ptxas is left to Triton"
    request = request_for(wanted, found[0], without)
    (candidate,) = request.candidates
    if refusal.way_out is None:
        oldest = oldest_arch_for(request, candidate, functools.partial(compilers_for, compiling.helpers))
        compiling.rest_later()
        way_out = f"The oldest arch that it compiles for is {oldest}." if oldest else "It compiles for no newer arch."
        refusal = refusal._replace(way_out=way_out)
        if refusal.shared is not None:  # a program may catch this one at every start, and try a smaller tile
            live.cache.put(live.image_key(wanted, without), refusal.parts())
    place = line_at_fault(candidate, RefusedError(refusal.reason, shared=refusal.shared))
    file, _, number = place.rpartition(":")
    lines = [
        f"{request.label} cannot run on {arch}: it {refusal.reason}.",
        f"  {place}: {linecache.getline(file, int(number)).strip()[:160]}",
        str(refusal.way_out),
    ]
    if (threads := 32 * wanted.options.num_warps) > MAX_THREADS:
        return TooLargeError("\n".join(lines), {"required": threads, "limit": MAX_THREADS, "name": "threads"})
    if refusal.shared is None:
        return UncompilableError("\n".join(lines), {"error_message": refusal.reason})
    figures = {"required": refusal.shared, "limit": arch.shared_limit, "name": "shared memory"}
    return TooLargeError("\n".join(lines) + " On this one, launch it with a smaller tile.", figures)
