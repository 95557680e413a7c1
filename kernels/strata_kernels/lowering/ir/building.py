"""Writes new operations of Triton's IR, as text."""

import contextlib
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strata_kernels.lowering.ir.module import Module, Operation, element_of, shape_of, tensor_type

NOT_PIPELINED = "} {tt.num_stages = 1 : i32}"  # as the end of a loop
_FLOAT_CODES = {"f16": "e", "f32": "f", "f64": "d"}


class Value(NamedTuple):
    name: str
    type: str

    @property
    def shape(self) -> list[int]:
        return shape_of(self.type)

    @property
    def element(self) -> str:
        return element_of(self.type)

    def type_of(self, element: str) -> str:
        """Its shape, with another element."""
        return tensor_type(self.shape, element)


Operand = Value | float


def _listed(values: Sequence[Value]) -> tuple[str, str]:
    """Their names, and their types."""
    return ", ".join(each.name for each in values), ", ".join(each.type for each in values)


class Code:
    """A run of operations. Where a method takes a number, it stands for a constant of the other operand's type."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._lines = list[str]()

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def add(self, *code: object) -> None:
        self._lines += map(str, code)

    def new(self, kind: str) -> Value:
        return Value(self._module.new_value(), kind)

    def emit(self, text: str, kind: str) -> Value:
        self.add(f"{(value := self.new(kind)).name} = {text}")
        return value

    def replace(self, operation: Operation, value: Value) -> None:
        """Takes the operation's place, and copies the value to its result. Triton folds this copy away."""
        name = operation.results[0]
        self.add(f"{name} = arith.select {self.constant(1, 'i1').name}, {value.name}, {value.name} : i1, {value.type}")
        operation.replace_with(self)

    def constant(self, number: float, kind: str) -> Value:
        code = _FLOAT_CODES.get(element_of(kind))
        text = f"0x{struct.pack(f'>{code}', number).hex()}" if code else str(int(number))
        return self.emit(f"arith.constant {f'dense<{text}>' if shape_of(kind) else text} : {kind}", kind)

    def apply(self, name: str, left: Value, right: Operand) -> Value:
        return self.emit(f"arith.{name} {left.name}, {self._like(left, right).name} : {left.type}", left.type)

    def absolute(self, value: Value) -> Value:
        return self.emit(f"math.absf {value.name} : {value.type}", value.type)

    def compare(self, predicate: str, left: Value, right: Operand) -> Value:
        name = "cmpf" if left.element in _FLOAT_CODES else "cmpi"
        text = f"arith.{name} {predicate}, {left.name}, {self._like(left, right).name} : {left.type}"
        return self.emit(text, left.type_of("i1"))

    def select(self, condition: Value, chosen: Value, otherwise: Operand) -> Value:
        operands = f"{condition.name}, {chosen.name}, {self._like(chosen, otherwise).name}"
        return self.emit(f"arith.select {operands} : {condition.type}, {chosen.type}", chosen.type)

    def cast(self, name: str, value: Value, element: str) -> Value:
        kind = value.type_of(element)
        return value if kind == value.type else self.emit(f"arith.{name} {value.name} : {value.type} to {kind}", kind)

    def bitcast(self, value: Value, element: str) -> Value:
        return self._retype("tt.bitcast", value, value.type_of(element))

    def assembly(self, ptx: str, operands: Sequence[Value], element: str, pack: int = 1) -> Value:
        """PTX with no effects, which is given `pack` elements of each operand. Narrow ones share registers."""

        def registers(kind: str) -> int:
            return math.ceil(pack / (2 if kind.endswith("16") else 4 if kind == "i8" else 1))

        constraints = ",".join(["=r"] * registers(element) + ["r"] * sum(registers(each.element) for each in operands))
        attributes = f'{{constraints = "{constraints}", packed_element = {pack} : i32, pure = true}}'
        names, types = _listed(operands)
        kind = operands[0].type_of(element)
        return self.emit(f'tt.elementwise_inline_asm "{ptx}" {attributes} {names} : {types} -> {kind}', kind)

    def reshape(self, value: Value, shape: list[int]) -> Value:
        return self._retype("tt.reshape", value, tensor_type(shape, value.element))

    def regroup(self, value: Value, shape: list[int]) -> Value:
        """A reshape that may put the elements in any order, so that none has to leave its thread."""
        kind = tensor_type(shape, value.element)
        return self.emit(f"tt.reshape {value.name} allow_reorder : {value.type} -> {kind}", kind)

    def transpose(self, value: Value) -> Value:
        """Swaps its last two axes."""
        *order, rows, columns = range(len(value.shape))
        order += [columns, rows]
        kind = tensor_type([value.shape[axis] for axis in order], value.element)
        axes = ", ".join(map(str, order))
        return self.emit(f"tt.trans {value.name} {{order = array<i32: {axes}>}} : {value.type} -> {kind}", kind)

    def splat(self, value: Value, shape: list[int]) -> Value:
        return self._retype("tt.splat", value, tensor_type(shape, value.element))

    def spread(self, value: Value, shape: list[int], *new_axes: int) -> Value:
        """Repeats it along the axes of `shape` that it lacks."""
        for axis in sorted(new_axes):
            kind = tensor_type([*value.shape[:axis], 1, *value.shape[axis:]], value.element)
            value = self.emit(f"tt.expand_dims {value.name} {{axis = {axis} : i32}} : {value.type} -> {kind}", kind)
        return self._retype("tt.broadcast", value, tensor_type(shape, value.element))

    def indices(self, shape: list[int], axis: int) -> Value:
        """Each element's index along an axis."""
        kind = tensor_type([shape[axis]], "i32")
        counted = self.emit(f"tt.make_range {{end = {shape[axis]} : i32, start = 0 : i32}} : {kind}", kind)
        return self.spread(counted, shape, *(other for other in range(len(shape)) if other != axis))

    def reduce(self, name: str, value: Value, axis: int) -> Value:
        return self.reduce_together(name, [value], axis)[0]

    def reduce_together(self, name: str, values: Sequence[Value], axis: int) -> list[Value]:
        """Each by itself. They have one type."""
        element = values[0].element
        shape = values[0].shape
        results = [self.new(tensor_type(shape[:axis] + shape[axis + 1 :], element)) for _ in values]
        lefts, rights = ([self.new(element) for _ in values] for _ in range(2))
        names, types = _listed(values)
        result_names, result_types = _listed(results)
        self.add(f'{result_names} = "tt.reduce"({names}) <{{axis = {axis} : i32}}> ({{')
        self.add(f"^bb0({', '.join(f'{each.name}: {element}' for each in lefts + rights)}):")
        self.give([self.apply(name, *pair) for pair in zip(lefts, rights, strict=True)], "tt.reduce.return")
        self.add(f"}}) : ({types}) -> ({result_types})")
        return results

    def reduce_all(self, name: str, value: Value) -> Value:
        if len(value.shape) > 1:
            value = self.regroup(value, [math.prod(value.shape)])
        return self.reduce(name, value, 0)

    def dot(self, left: Value, right: Value, total: Value, attributes: str = "") -> Value:
        """Without attributes, fp32 operands are multiplied exactly."""
        operands = f"{left.name}, {right.name}, {total.name}{attributes}"
        return self.emit(f"tt.dot {operands} : {left.type} * {right.type} -> {total.type}", total.type)

    @contextlib.contextmanager
    def repeat(self, count: int | Value, carried: Value, result: str) -> Iterator[tuple[Value, Value]]:
        """A loop that carries one value. It gives the counter and that value, and the block ends with `give`."""
        start, step = (self.constant(number, "i32") for number in (0, 1))
        end = self._like(start, count)
        counter = self.new("i32")
        inside = self.new(carried.type)
        self.add(
            f"{result} = scf.for {counter.name} = {start.name} to {end.name} step {step.name} "
            f"iter_args({inside.name} = {carried.name}) -> ({carried.type}) : i32 {{"
        )
        yield counter, inside
        self.add(NOT_PIPELINED)

    @contextlib.contextmanager
    def branch(self, condition: Value, results: Sequence[Value], otherwise: "Code") -> Iterator[None]:
        """The block runs if the condition holds. It ends with `give`, and so does `otherwise`."""
        names, types = _listed(results)
        self.add(f"{names} = scf.if {condition.name} -> ({types}) {{")
        yield
        self.add("} else {", otherwise, "}")

    def give(self, values: Sequence[Value], operation: str = "scf.yield") -> None:
        names, types = _listed(values)
        self.add(f"{operation} {names} : {types}")

    def _like(self, model: Value, operand: Operand) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, model.type)

    def _retype(self, name: str, value: Value, kind: str) -> Value:
        return value if kind == value.type else self.emit(f"{name} {value.name} : {value.type} -> {kind}", kind)
