"""Resolves a kernel's names, and puts the functions that it calls in line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from strata_build.simulator.errors import UnknownPtxError
from strata_build.simulator.instructions.model import Flow, Form
from strata_build.simulator.instructions.table import semantics_of
from strata_build.simulator.ptx.literals import bits_of_literal, integer_in
from strata_build.simulator.ptx.steps import BranchTarget, Constant, FlatKernel, Guard, Register, Step, Value
from strata_build.simulator.ptx.storage import WINDOWS, Layout, ModuleMemory, Symbol
from strata_build.simulator.ptx.syntax import NAME, Function, Label, PtxModule, Scope, Statement, Variable, bits_of

_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|[^,]+)\s*,?")
_NAMED = re.compile(rf"(!?)\s*({NAME})(?:\.(\w+))?\s*([-+].*)?")
_CALL = re.compile(rf"\s*(?:\(([^)]*)\)\s*,)?\s*({NAME})\s*(?:,\s*\(([^)]*)\))?\s*")
_SPACE = re.compile(r"\.(global|const|shared|local|param)\b(?:::\w+)?")
_BUILT_IN = ("vprintf", "__assertfail")
_MOST_STEPS = 1_000_000  # the checks keep a step's number in 20 bits

_Meaning = Register | Symbol | BranchTarget | tuple[str, ...]


@dataclass
class _Names:
    outer: "_Names | None"
    known: dict[str, _Meaning] = field(default_factory=dict)
    families: dict[str, tuple[int, bool]] = field(default_factory=dict)  # `%r<8>`: its count, and whether they are wide


@dataclass
class _Operands:
    values: list[Value] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    selectors: list[str] = field(default_factory=list)


def flatten(module: PtxModule, memory: ModuleMemory, kernel: Function) -> FlatKernel:
    """Raises UnknownPtxError."""
    return _Flattener(module, memory).flatten(kernel)


class _Flattener:
    def __init__(self, module: PtxModule, memory: ModuleMemory) -> None:
        self._module = module
        self._memory = memory
        self._steps: list[Step | BranchTarget] = []
        self._is_wide: list[bool] = []
        self._local = Layout("local")
        self._top = _Names(None, dict(memory.symbols))
        self._names = self._top
        self._calls: list[tuple[str, BranchTarget]] = []  # the functions that are being put in line, and their ends
        self._statement: Statement
        self._shared: dict[str, Symbol] = {}

    def flatten(self, kernel: Function) -> FlatKernel:
        static_shared = self._place_shared(kernel)
        layout = Layout("param")
        parameters = {each.name: layout.place(each) for each in kernel.parameters}
        self._add_scope(kernel.body, _Names(self._top, dict(parameters)))
        self._steps.append(Step(self._statement, Flow.EXIT))
        return FlatKernel(self._steps, self._is_wide, list(parameters.values()), static_shared, self._local.size)

    def _place_shared(self, kernel: Function) -> int:
        """Only what this kernel names takes room. Every array of no size starts where the others end."""
        declared = [*self._module.variables]
        named: set[str] = set()
        scopes = [kernel.body]
        for scope in scopes:
            declared += [item for item in scope.items if isinstance(item, Variable)]
            text = " ".join(item.operands for item in scope.items if isinstance(item, Statement))
            new = set(re.findall(NAME, text)) - named
            named |= new
            scopes += [item for item in scope.items if isinstance(item, Scope)]
            scopes += [self._module.functions[name].body for name in sorted(new & self._module.functions.keys())]
        layout = Layout("shared")
        used = [each for each in declared if each.space == "shared" and each.name in named]
        for variable in sorted(used, key=lambda each: (not each.size, -each.alignment)):
            self._shared[variable.name] = layout.place(variable)
        self._top.known |= self._shared
        return layout.size

    def _add_scope(self, scope: Scope, names: _Names) -> None:
        outer = self._names
        self._names = names
        names.known |= {item.name: item.targets or BranchTarget() for item in scope.items if isinstance(item, Label)}
        for item in scope.items:
            if isinstance(item, Statement):
                self._add_statement(item)
            elif isinstance(item, Scope):
                self._add_scope(item, _Names(names))
            elif isinstance(item, Variable):
                self._declare(item)
            elif isinstance(target := names.known[item.name], BranchTarget):
                self._steps.append(target)
        self._names = outer

    def _declare(self, variable: Variable) -> None:
        names = self._names
        if variable.space in ("local", "param"):  # a call's parameters are each thread's own
            names.known[variable.name] = self._local.place(variable)
        elif variable.space in ("global", "const"):
            names.known[variable.name] = self._memory.place(variable)
        elif variable.space == "reg":
            family, _, count = variable.name.partition("<")
            is_wide = bits_of(variable.type) == 64
            if count:
                names.families[family] = int(count.rstrip(">")), is_wide
            else:
                names.known[family] = self._new_register(is_wide=is_wide)

    def _new_register(self, *, is_wide: bool = False) -> Register:
        self._is_wide.append(is_wide)
        return len(self._is_wide) - 1

    def _look_up(self, name: str) -> _Meaning | None:
        names: _Names | None = self._names
        while names:
            if name in names.known:
                return names.known[name]
            family = name.rstrip("0123456789")
            if family != name and family in names.families and int(name[len(family) :]) < names.families[family][0]:
                return names.known.setdefault(name, self._new_register(is_wide=names.families[family][1]))
            names = names.outer
        return None

    def _add_statement(self, statement: Statement) -> None:
        self._statement = statement
        guard = self._guard(statement.guard) if statement.guard else None
        name = statement.opcode.partition(".")[0]
        if name == "bra":
            self._branch(self._target(statement.operands.strip()), guard, is_counted=True)
        elif name == "ret" and self._calls:
            self._branch(self._calls[-1][1], guard, is_counted=True)
        elif name in ("ret", "exit"):
            self._steps.append(Step(statement, Flow.EXIT, guard, is_counted=True))
        elif name in ("call", "brx"):
            after = BranchTarget()
            if guard:
                self._branch(after, guard._replace(is_inverted=not guard.is_inverted))
            (self._add_call if name == "call" else self._add_table_branch)(statement.operands, after)
            self._steps.append(after)
        else:
            self._add_instruction(statement, guard)

    def _guard(self, text: str) -> Guard:
        if not isinstance(register := self._look_up(text.lstrip("@!")), int):
            raise UnknownPtxError(f"the guard {text}, which is no predicate")
        return Guard(register, text.startswith("@!"))

    def _target(self, name: str) -> BranchTarget:
        if not isinstance(target := self._look_up(name), BranchTarget):
            raise UnknownPtxError(f"a branch to {name}, which is no label")
        return target

    def _branch(self, target: BranchTarget, guard: Guard | None, *, is_counted: bool = False) -> None:
        self._steps.append(Step(self._statement, Flow.BRANCH, guard, target=target, is_counted=is_counted))

    def _add_table_branch(self, operands: str, after: BranchTarget) -> None:
        index, table = (each.strip() for each in operands.split(","))
        chosen = self._value(index, _Operands())
        names = self._look_up(table)
        for number, name in enumerate(names if isinstance(names, tuple) else ()):
            is_chosen = self._computed("setp.eq.u32", chosen, Constant(number))
            self._branch(self._target(str(name)), Guard(is_chosen, False))
        self._emit(Form("trap", ()), [])

    def _add_call(self, operands: str, after: BranchTarget) -> None:
        if not (call := _CALL.fullmatch(operands)):
            raise UnknownPtxError("a call through a function pointer")
        name = call[2]
        results, arguments = ([self._look_up(each) for each in re.findall(NAME, call[part] or "")] for part in (1, 3))
        passed = [each for each in (*results, *arguments) if isinstance(each, Symbol)]
        if len(passed) != len(results) + len(arguments):
            raise UnknownPtxError(f"a call of {name} with arguments in registers")
        if name in _BUILT_IN:
            self._add_built_in(name, passed[: len(results)], passed[len(results) :])
            return
        if name not in self._module.functions:
            raise UnknownPtxError(f"a call of {name}, which is not in its PTX")
        if name in dict(self._calls) or len(self._steps) > _MOST_STEPS:
            raise UnknownPtxError(f"calls of {name} that recurse, or that add up to over a million instructions")
        function = self._module.functions[name]
        formal = [each.name for each in (*function.results, *function.parameters)]
        self._calls.append((name, after))
        self._add_scope(function.body, _Names(self._top, dict(zip(formal, passed, strict=True))))
        self._calls.pop()

    def _add_built_in(self, name: str, results: list[Symbol], arguments: list[Symbol]) -> None:
        values: list[Value] = []
        for argument in arguments:
            values.append(self._new_register(is_wide=True))
            self._emit(Form(f"ld.local.u{8 * argument.size}", (1, 1)), [values[-1], Constant(0)], [argument.address])
        returned = self._computed(f"call.{name}", *values)
        for result in results:
            self._emit(Form("st.local.u32", (1, 1)), [Constant(0), returned], [result.address])

    def _add_instruction(self, statement: Statement, guard: Guard | None) -> None:
        operands = _Operands()
        opcode = statement.opcode
        for text in _OPERAND.findall(statement.operands.strip()):
            before = len(operands.values)
            if text[0] == "[":
                base, _, coordinates = text[1:-1].partition(",")
                opcode = self._add_address(opcode, base.strip(), operands)
                parts = re.findall(r"[^{},\s][^{},]*", coordinates)
            elif text[0] == "{":
                parts = text[1:-1].split(",")
            else:
                parts = text.split("|") if "|" in text and not before else [text]
            operands.values += [self._value(part.strip(), operands) for part in parts]
            operands.widths.append(len(operands.values) - before)
        selectors = tuple(operands.selectors) if any(operands.selectors) else ()
        form = Form(opcode, tuple(operands.widths), selectors)
        self._emit(form, operands.values, operands.offsets, guard, is_counted=True)

    def _add_address(self, opcode: str, text: str, operands: _Operands) -> str:
        """Gives the opcode, with the space that a parameter really is in."""
        named = _NAMED.fullmatch(text)
        base = self._look_up(named[2]) if named else None
        offset = integer_in((named[4] or "0") if named and base is not None else text)
        if isinstance(base, Symbol):
            offset += base.address + (0 if _SPACE.search(opcode) else WINDOWS[base.space])
            opcode = _SPACE.sub(".local", opcode) if base.space == "local" else opcode
        operands.values.append(base if isinstance(base, int) else Constant(0))
        operands.offsets.append(offset)
        return opcode

    def _value(self, text: str, operands: _Operands) -> Value:
        named = _NAMED.fullmatch(text)
        meaning = self._look_up(named[2]) if named else None
        operands.selectors.append(named[3] or "" if named and meaning is not None else "")
        if not named:
            return Constant(bits_of_literal(text, _literal_type(self._statement.opcode, len(operands.widths))))
        if isinstance(meaning, int) and not named[4]:
            return self._computed("not.pred", meaning) if named[1] else meaning
        if isinstance(meaning, Symbol):
            return Constant((meaning.address + integer_in(named[4] or "0")) % 2**64)
        if text == "_":
            return self._new_register(is_wide=True)
        if text == "WARP_SZ":
            return Constant(32)
        if text[0] == "%" and meaning is None:
            return self._computed(f"special.{text[1:].replace('.', '_')}", is_wide=True)
        raise UnknownPtxError(f"the operand `{text}` in `{self._statement}`")

    def _computed(self, opcode: str, *sources: Value, is_wide: bool = False) -> Register:
        result = self._new_register(is_wide=is_wide)
        self._emit(Form(opcode, (1,) * (1 + len(sources))), [result, *sources])
        return result

    def _emit(
        self,
        form: Form,
        values: Sequence[Value],
        offsets: Sequence[int] = (),
        guard: Guard | None = None,
        *,
        is_counted: bool = False,
    ) -> None:
        semantics = semantics_of(form)
        count = len(semantics.results)
        results = tuple(each for each in values[:count] if isinstance(each, int))
        widths = [(self._is_wide[each], kind) for each, kind in zip(results, semantics.results, strict=False)]
        if len(results) != count or any(kind.is_wide and not is_wide for is_wide, kind in widths):
            raise UnknownPtxError(f"`{self._statement}`, whose result has no register of its size")
        sources = tuple(values[count:])
        self._steps.append(
            Step(self._statement, semantics.flow, guard, form, results, sources, tuple(offsets), None, is_counted)
        )
        for register, (is_wide, kind) in zip(results, widths, strict=True):
            if is_wide and not kind.is_wide:
                extension = "cvt.s64.s32" if kind.is_signed else "cvt.u64.u32"
                self._emit(Form(extension, (1, 1)), [register, register], guard=guard)


def _literal_type(opcode: str, position: int) -> str:
    """The type that decides what a number means as the operand at `position`."""
    name, *modifiers = opcode.split(".")
    if name == "slct":
        return modifiers[-1 if position == 3 else -2]
    is_predicate = name in ("selp", "setp", "set") and position == 3
    return "" if is_predicate or not modifiers else modifiers[-1]
