"""The one way from a kernel's IR to its image. It tries the configs in order, and chooses by the compiler's figures."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from strata_kernels.lowering import fitting
from strata_kernels.lowering.images import BuiltImage, Prepared
from strata_kernels.lowering.interface import Candidate, CompileRequest, Compilers, RefusedError
from strata_kernels.lowering.table import switches_of

_log = logging.getLogger(__name__)


class Compiled(NamedTuple):
    images: list[BuiltImage]  # the best first. There are several only if the request wants all configs


class Refused(NamedTuple):
    reasons: list[tuple[Candidate, RefusedError]]


def compile_variant(
    request: CompileRequest, compilers: Compilers, on_try: Callable[[Candidate], object] = lambda candidate: None
) -> Compiled | Refused:
    """The same request and releases give the same bytes. `on_try` hears which config is being compiled."""
    search = _Search(request, compilers, on_try)
    images = search.choose()
    return Compiled(images) if images else Refused(search.refusals)


class _Search:
    """A config that builds as it is written comes before any that has to be fitted."""

    def __init__(self, request: CompileRequest, compilers: Compilers, on_try: Callable[[Candidate], object]) -> None:
        self._request = request
        self._compilers = compilers
        self._on_try = on_try
        self._passed: list[tuple[Prepared, BuiltImage]] = []
        self._too_large: list[tuple[Prepared, RefusedError]] = []
        self.refusals: list[tuple[Candidate, RefusedError]] = []

    def choose(self) -> list[BuiltImage]:
        hopeless = []
        for candidate in self._request.candidates:
            self._on_try(candidate)
            try:
                prepared = Prepared(self._request, candidate, self._compilers)
            except RefusedError as refused:
                self._refuse(candidate, refused)
                continue
            if not (candidate.tuned_for or self._request.all_configs) and self._is_hopeless(prepared):
                hopeless.append(prepared)
            elif image := self._try(prepared):
                return [image]
        for prepared in sorted(hopeless, key=self._weight_of):
            # All that were built spill, so one that is lighter than any of them is worth a try after all.
            if all(self._weight_of(prepared) < self._weight_of(other) for other, _ in self._passed):
                self._try(prepared)
        for prepared, too_large in self._too_large:
            if not self._passed:
                self._try(prepared, too_large)
        if not self._passed:
            return []
        (prepared, image), *others = sorted(
            self._passed, key=lambda pair: 0 if pair[1].is_lean else pair[1].variant.spills
        )
        self._on_try(prepared.candidate)
        if self._request.has_rivals and fitting.is_old(prepared.arch) and image.variant.spills >= fitting.BEYOND_HELP:
            self._refuse(prepared.candidate, RefusedError(f"spills {image.variant.spills} bytes", is_hopeless=True))
            return []
        best = fitting.with_fewer_spills(prepared, image)
        if not self._request.all_configs:
            return [best]
        every = [(prepared, best), *others]
        return [image for _, image in every] + [other for pair in every for other in self._switched(*pair)]

    def _switched(self, prepared: Prepared, image: BuiltImage) -> Iterator[BuiltImage]:
        """The same config without each optional lowering, where that stands a chance."""
        for switch in switches_of(image.variant) if image.is_lean and not prepared.candidate.without else ():
            candidate = replace(prepared.candidate, without=switch, tuned_for=())
            with contextlib.suppress(RefusedError):
                yield fitting.as_written(Prepared(self._request, candidate, self._compilers))

    def _weight_of(self, prepared: Prepared) -> float:
        return fitting.weight_of(prepared.ir, general=self._request.general)

    def _is_hopeless(self, prepared: Prepared) -> bool:
        tried = [fitting.Tried(self._weight_of(other), image.variant.spills) for other, image in self._passed]
        return fitting.is_hopeless(prepared.arch, self._weight_of(prepared), tried)

    def _try(self, prepared: Prepared, too_large: RefusedError | None = None) -> BuiltImage | None:
        """An image that ends the search, if this is one."""
        self._on_try(prepared.candidate)
        try:
            image = (
                fitting.into_shared_memory(prepared, too_large) if too_large else fitting.past_the_pipeliner(prepared)
            )
        except RefusedError as refused:
            if refused.shared is not None and not too_large:
                self._too_large.append((prepared, refused))
            else:
                self._refuse(prepared.candidate, refused)
            return None
        self._note(prepared.candidate, f"spills {image.variant.spills}")
        self._passed.append((prepared, image))
        return image if not self._request.all_configs and (image.is_lean or image.variant.tuned_for) else None

    def _refuse(self, candidate: Candidate, refused: RefusedError) -> None:
        self._note(candidate, refused.reason)
        self.refusals.append((candidate, refused))

    def _note(self, candidate: Candidate, outcome: str) -> None:
        _log.debug("%s on %s, %s: it %s", self._request.label, self._request.cell, candidate.config, outcome)
