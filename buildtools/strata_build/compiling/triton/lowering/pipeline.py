"""Runs one Triton's back end over IR, with lowerings between its passes. Only a worker imports it."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton._C.libtriton import ir, passes

from strata_build.compiling.triton.lowering.model import Lowering, Stage, UnknownFormError, apply

_CHOOSES_INSTRUCTIONS = "add_accelerate_matmul"


class Pipeline:
    """Where no lowering changes the code, it does just what Triton does."""

    def __init__(self, backend: Any, lowerings: Sequence[Lowering]) -> None:
        self._backend, self._lowerings, self._context = backend, lowerings, ir.context()
        ir.load_dialects(self._context)
        backend.load_dialects(self._context)
        self.applied: list[dict[str, Any]] = []

    def parse(self, text: str) -> Any:
        # Triton parses only files. A path under /proc leaves nothing behind if the job is killed.
        with tempfile.TemporaryFile() as file:
            file.write(text.encode())
            file.flush()
            module = ir.parse_mlir_module(f"/proc/self/fd/{file.fileno()}", self._context)
        module.context = self._context
        return module

    def lower(self, stage: Stage, module: Any) -> str | None:
        """The module's new text, or None if no lowering of this stage changes it."""
        if not self._at(stage):
            return None
        text, applied = apply(self._at(stage), module.str_nodebug(), self)
        self.applied += applied
        return text if applied else None

    def make_ttgir(self, stage: Callable[[Any], Any], module: Any) -> Any:
        """Triton's own stage, paused before the pass that chooses the products' instructions."""
        if not self._at("layouts"):
            return stage(module)
        with self._only(before=True):
            module = stage(module)
        if lowered := self.lower("layouts", module):
            module = self.parse(lowered)
        with self._only(before=False):
            return stage(module)

    def choose_product_instructions(self, text: str) -> str:
        module, manager = self.parse(text), ir.pass_manager(self._context)
        getattr(passes.ttgpuir, _CHOOSES_INSTRUCTIONS)(manager)
        manager.run(module, "lowering")
        return str(module.str_nodebug())

    def _at(self, stage: Stage) -> list[Lowering]:
        return [lowering for lowering in self._lowerings if lowering.stage == stage]

    @contextlib.contextmanager
    def _only(self, *, before: bool) -> Iterator[None]:
        """Lets Triton add only the passes before that one, or only the rest."""
        scope = vars(sys.modules[type(self._backend).__module__])
        originals = {name: scope[name] for name in ("passes", "nvidia")}
        seen: list[str] = []

        def admit(name: str) -> bool:
            seen.append(name)
            return (_CHOOSES_INSTRUCTIONS not in seen) == before

        scope.update({name: _Filtered(original, admit) for name, original in originals.items()})
        try:
            yield
        finally:
            scope.update(originals)
        if seen.count(_CHOOSES_INSTRUCTIONS) != 1:
            raise UnknownFormError(
                "is compiled by a Triton that does not choose its products' instructions in one pass"
            )


class _Filtered:
    """Stands for one of Triton's namespaces of passes."""

    def __init__(self, namespace: Any, admit: Callable[[str], bool]) -> None:
        self._namespace, self._admit = namespace, admit

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._namespace, name)
        if name.startswith("add_"):
            return member if self._admit(name) else lambda *arguments: None
        return member if callable(member) else _Filtered(member, self._admit)
