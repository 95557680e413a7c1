"""Runs one Triton's back end over IR, with lowerings between its passes. Only a worker imports it."""

import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

from triton._C.libtriton import ir, passes

from strata_kernels.format.entries import AppliedLowering
from strata_kernels.lowering.gates import why_too_much_shared
from strata_kernels.lowering.interface import RefusedError
from strata_kernels.lowering.model import Lowering, Stage, Task, UnknownFormError, apply
from strata_kernels.lowering.table import LOWERINGS
from strata_kernels.processes.memory_files import memory_file, path_of

_CHOOSES_INSTRUCTIONS = "add_accelerate_matmul"
_COALESCES = "add_coalesce"
_ASSERTION = re.compile(r"^ *tt\.assert .*", re.MULTILINE)


class Pipeline:
    """Where no lowering changes the code, it does just what Triton does."""

    def __init__(self, backend: Any, task: Task) -> None:
        self._backend = backend
        self.task = task
        self._context = ir.context()
        self._lowerings = [LOWERINGS[name] for name in task.lowerings]
        self._scope = type(backend).add_stages.__globals__
        ir.load_dialects(self._context)
        backend.load_dialects(self._context)
        self.applied: list[AppliedLowering] = []

    def parse(self, text: str) -> Any:
        # An assertion's message has its file's name, which here would be that of a descriptor.
        if "tt.assert" in text and (kernel := re.search(r"tt\.func public @(\w+)", text)):
            text = _ASSERTION.sub(rf'\g<0> loc("{kernel[1]}":0:0)', text)
        with memory_file(text.encode()) as file:  # Triton parses only files
            module = ir.parse_mlir_module(path_of(file), self._context)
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
        with self._replaced(
            passes=_Filtered(self._scope["passes"], lambda name: self.task.coalesces or name != _COALESCES)
        ):
            if not self._at("layouts"):
                return stage(module)
            with self._only(before=True):
                module = stage(module)
            if lowered := self.lower("layouts", module):
                module = self.parse(lowered)
            with self._only(before=False):
                return stage(module)

    def make_llir(self, stage: Callable[[Any], str], module: Any, shared_limit: int) -> str:
        """Triton's own stage. It stops before LLVM, which takes most of the time, if the kernel cannot fit."""

        def check(name: str) -> bool:
            if (shared := module.get_int_attr("ttg.shared") or 0) > shared_limit:
                raise RefusedError(why_too_much_shared(shared, shared_limit), shared=shared)
            return True

        with self._replaced(llvm=_Filtered(self._scope["llvm"], check, prefix="to_module")):
            text = stage(module)
        for lowering in (LOWERINGS[each.name] for each in self.applied):
            text = lowering.finish(text) if lowering.finish else text
        return text

    def choose_product_instructions(self, text: str) -> str:
        return self._after(getattr(passes.ttgpuir, _CHOOSES_INSTRUCTIONS), text)

    def turn_descriptors_into_pointers(self, text: str) -> str:
        return self._after(passes.ttir.add_rewrite_tensor_descriptor_to_pointer, text)

    def _after(self, add_pass: Callable[[Any], None], text: str) -> str:
        module = self.parse(text)
        manager = ir.pass_manager(self._context)
        add_pass(manager)
        manager.run(module, "lowering")
        return str(module.str_nodebug())

    def _at(self, stage: Stage) -> list[Lowering]:
        return [lowering for lowering in self._lowerings if lowering.stage == stage]

    @contextlib.contextmanager
    def _only(self, *, before: bool) -> Iterator[None]:
        """Lets Triton add only the passes before that one, or only the rest."""
        seen: list[str] = []

        def admit(name: str) -> bool:
            seen.append(name)
            return (_CHOOSES_INSTRUCTIONS not in seen) == before

        with self._replaced(**{name: _Filtered(self._scope[name], admit) for name in ("passes", "nvidia")}):
            yield
        if seen.count(_CHOOSES_INSTRUCTIONS) != 1:
            raise UnknownFormError(
                "is compiled by a Triton that does not choose its products' instructions in one pass"
            )

    @contextlib.contextmanager
    def _replaced(self, **stand_ins: Any) -> Iterator[None]:
        """These are globals of Triton's back end."""
        originals = {name: self._scope[name] for name in stand_ins}
        self._scope.update(stand_ins)
        try:
            yield
        finally:
            self._scope.update(originals)


class _Filtered:
    """Stands for one of Triton's namespaces, and asks before it gives out a function whose name has this prefix."""

    def __init__(self, namespace: Any, admit: Callable[[str], bool], prefix: str = "add_") -> None:
        self._namespace = namespace
        self._admit = admit
        self._prefix = prefix

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._namespace, name)
        if name.startswith(self._prefix):
            return member if self._admit(name) else lambda *arguments: None
        return (
            _Filtered(member, self._admit, self._prefix) if isinstance(member, types.ModuleType | _Filtered) else member
        )
