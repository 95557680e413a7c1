"""What the runtime must know of each kind of kernel. A manifest's row names its kind, and `KINDS` lists them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from strata_kernels.errors import CacheError, LaunchError, update_command
from strata_kernels.format.entries import Variant

_MOST_LAYERS = 64  # a block's third size


class Kind:
    """The methods are for a variant that the launcher starts. By default, its compiler has fixed its sizes."""

    def __init__(
        self, name: str, *, is_triton: bool = False, is_library: bool = False, is_as_given: bool = False
    ) -> None:
        self.name = name
        self.is_triton = is_triton  # it has configs to tune, plain Triton as its reference, and Triton's faults
        self.is_library = is_library  # `Cache.library` opens it
        self.is_as_given = is_as_given  # its program chose its targets, and what sort of file it is

    def block(self, variant: Variant) -> Sequence[int]:
        return variant.threads, 1, 1

    def most_shared(self, variant: Variant, limit: int) -> int:
        """The static and dynamic shared memory that its launches may use, on a card with this limit."""
        return variant.static_shared + variant.shared

    def resized(self, variant: Variant, block: Any = None, shared: Any = None) -> Variant:
        """For a launch that gives sizes of its own."""
        raise LaunchError(
            f"{variant.kernel} is a Triton kernel, whose compiler sets `block` and `shared`. Remove them."
        )


class _SizedAtLaunch(Kind):
    """A launch may ask for a smaller block, or less shared memory, than the build has checked."""

    def block(self, variant: Variant) -> Sequence[int]:
        return tuple(variant.config["block"])

    def most_shared(self, variant: Variant, limit: int) -> int:
        return limit  # one loaded function serves launches of every size

    def resized(self, variant: Variant, block: Any = None, shared: Any = None) -> Variant:
        if block is not None:
            sizes = [*block] if isinstance(block, tuple | list) else [block]
            is_valid = 1 <= len(sizes) <= 3 and all(type(size) is int and size > 0 for size in sizes)
            if not is_valid or math.prod(sizes) > variant.threads or max(sizes[2:], default=1) > _MOST_LAYERS:
                raise LaunchError(
                    f"{variant.label}: block is {block!r}. Give 1 to 3 positive integers, the third at most "
                    f"{_MOST_LAYERS}, that make at most {variant.threads} threads. For more, raise `block` in "
                    "strata.toml."
                )
            variant = variant._replace(threads=math.prod(sizes), config={"block": [*sizes, 1, 1][:3]})
        if shared is not None:
            if type(shared) is not int or not 0 <= shared <= variant.shared:
                raise LaunchError(
                    f"{variant.label}: shared is {shared!r}. Give 0 to {variant.shared} bytes. For more, raise "
                    "`shared` in strata.toml."
                )
            variant = variant._replace(shared=shared)
        return variant


TRITON = Kind("triton", is_triton=True)
INDUCTOR = Kind("inductor")
CUDA_KERNEL = _SizedAtLaunch("cuda-kernel")
CUDA_LIBRARY = Kind("cuda-library", is_library=True)
EXTENSION = Kind("extension")
COMPILER_RUN = Kind("compiler-run", is_as_given=True)
KINDS = {kind.name: kind for kind in (TRITON, INDUCTOR, CUDA_KERNEL, CUDA_LIBRARY, EXTENSION, COMPILER_RUN)}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        cause = f"This wheel has kernels of the kind {name}, which is newer than this strata-kernels."
        raise CacheError(cause, command=update_command())
    return KINDS[name]
