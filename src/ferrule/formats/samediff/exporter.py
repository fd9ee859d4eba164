"""From a graph to a file's records. Each op has a rule, or is written as its decomposition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from ferrule.errors import GraphError, UnsupportedError
from ferrule.formats.samediff.draft import Draft, Tensor
from ferrule.formats.samediff.records import FlatGraph, Variable
from ferrule.formats.variables import kind_of, stored_array
from ferrule.ir import Graph, Node, Output, Size, TensorType
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Atom, Symbol, as_symbol
from ferrule.ir.types import BOOL, FLOAT32, INT64
from ferrule.ops.composite import Composite
from ferrule.ops.sources import Constant

Rule = Callable[["Exporter", Node, Any], Tensor | Sequence[Tensor]]
_SIZE_FUNCTIONS = {"floor_divide": "floordiv", "min": "minimum", "max": "maximum"}


class Exporter:
    """Writes the nodes of one graph or region. A rule may build more nodes, and ask for those."""

    def __init__(self, draft: Draft, rules: Mapping[type, Rule], refused: dict[str, list[str]]) -> None:
        self.draft, self.rules, self.refused = draft, rules, refused
        self.tensors: dict[Output, Tensor] = {}
        self.written: set[Node] = set()
        self.axes: dict[Symbol, tuple[Tensor, int]] = {}
        self.sizes: dict[Atom, Tensor] = {}

    def __call__(self, value: Output) -> Tensor:
        for node in ancestors([value.node], self.written):
            if not isinstance(node.op, Constant):  # Those wait to be read, since a rule may want another layout.
                self._write(node)
        if value not in self.tensors and isinstance(value.op, Constant):
            is_trainable = kind_of(value) == "trainable"
            array = value.op.value
            self.bind(
                value,
                self.draft.add(Variable("", array, kind="trainable")) if is_trainable else self.draft.constant(array),
            )
        return self.tensors[value]

    def inputs(self, node: Node) -> list[Tensor]:
        return [self(source) for source in node.sources]

    def bind(self, value: Output, tensor: Tensor) -> None:
        self.tensors[value] = tensor = self.draft.with_names(tensor, value.tensor.names)
        self.written.add(value.node)
        for axis, size in enumerate(value.type.shape if isinstance(value.type, TensorType) else ()):
            if (symbol := as_symbol(size)) is not None:
                self.axes.setdefault(symbol, (tensor, axis))

    def inner(
        self, parameters: Iterable[Output], arguments: Sequence[Tensor], results: Sequence[Output]
    ) -> list[Tensor]:
        """Write a region."""
        exporter = Exporter(self.draft, self.rules, self.refused)
        for parameter, argument in zip(parameters, arguments, strict=True):
            exporter.bind(parameter, argument)
        return [exporter(value) for value in results]

    def _write(self, node: Node) -> None:
        op = node.op
        try:
            with originating(node.origins):
                if (rule := self.rules.get(type(op))) is not None:
                    results = rule(self, node, op)
                elif isinstance(op, Composite):
                    results = self(op.decompose(*node.sources))
                else:
                    raise UnsupportedError(op.name)
        except UnsupportedError as error:  # Carry on, so that all are listed at once.
            self.refused.setdefault(str(error), []).append(node.origins[0] if node.origins else op.name)
            results = [self.draft.constant(0, FLOAT32) for _ in node.outputs]
        for value, tensor in zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=True):
            self.bind(value, tensor)

    def size(self, size: Size) -> Tensor:
        """An int64 scalar."""
        if isinstance(size, int):
            return self.draft.constant(size, INT64)
        terms = []
        for monomial, coefficient in sorted(size.terms, key=str):
            factors = [self._atom(atom) for atom, power in sorted(monomial, key=str) for _ in range(power)]
            if coefficient != 1 or not factors:
                factors.append(self.size(coefficient))
            terms.append(self._folded("multiply", factors))
        return self._folded("add", terms)

    def shape(self, sizes: Sequence[Size]) -> Tensor:
        """An int64 vector."""
        if all(isinstance(size, int) for size in sizes):
            return self.draft.constant(sizes, INT64)
        return self.draft.op("stack", [self.size(size) for size in sizes], integers=(0,))

    def _folded(self, name: str, operands: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: self.draft.op(name, [a, b]), operands)

    def _if_equal(self, test: Tensor, number: int, then: Tensor, otherwise: Tensor) -> Tensor:
        return self.draft.op(
            "select", [self.draft.op("equals", [test, self.size(number)], BOOL), then, otherwise], INT64
        )

    def _atom(self, atom: Atom) -> Tensor:
        if atom in self.sizes:
            return self.sizes[atom]
        if isinstance(atom, Symbol):
            if atom not in self.axes:
                raise UnsupportedError(f"the size {atom.name}, which is no axis of an input")
            tensor, axis = self.axes[atom]
            result = self.draft.op("size_at", [tensor], INT64, integers=(axis,))
        else:
            operands = [self.size(argument) for argument in atom.arguments]
            if atom.function == "if_zero":
                result = self._if_equal(operands[0], 0, *operands[1:])
            elif atom.function == "broadcast":
                result = reduce(lambda a, b: self._if_equal(a, 1, b, a), operands)
            else:
                result = self._folded(_SIZE_FUNCTIONS[atom.function], operands)
        return self.sizes.setdefault(atom, result)


def _input(name: str, value: Output) -> Variable:
    type, kind = value.type, kind_of(value)
    if getattr(type, "kind", "tensor") != "tensor":
        raise UnsupportedError(f'input "{name}" is {type}, and SameDiff takes only tensors; use .ferrule or .onnx')
    shape = None
    if isinstance(type, TensorType) and kind == "placeholder":
        shape = tuple(size if isinstance(size, int) else -1 for size in type.shape)
    return Variable(name, stored_array(value), kind=kind, dtype=type.dtype, shape=shape)


def export_graph(graph: Graph, rules: Mapping[type, Rule], is_legacy: bool) -> FlatGraph:
    if not isinstance(graph, Graph):
        raise GraphError(f"only a Graph can be saved, not {type(graph).__name__}")
    graph = graph.copy()
    for name, value in (graph.inputs | graph.outputs).items() if is_legacy else ():
        if value.type.dtype not in (None, FLOAT32):
            raise UnsupportedError(f'"{name}" is {value.type}, and the legacy layout has only float32; use the current')
    draft = Draft(is_legacy, [*graph.inputs, *graph.output_names])
    exporter = Exporter(draft, rules, {})
    for name, value in graph.inputs.items():
        exporter.bind(value, draft.add(_input(name, value)))
    outputs = []
    for name, value in graph.outputs.items():
        tensor = exporter(value)
        if name in graph.inputs and graph.inputs[name] != value:
            raise UnsupportedError(f'"{name}" names an input and another output, and SameDiff\'s names are unique')
        if getattr(value.type, "kind", "tensor") not in ("tensor", "unknown"):
            exporter.refused.setdefault(f"an output of type {value.type}", []).append(name)
        if name not in graph.inputs:
            tensor = draft.op("identity", [tensor])
            draft.name(tensor, name)
        outputs.append(tensor)
    if exporter.refused:
        lines = [
            f"  {what}: {at[0]}{f' and {len(at) - 1} more' if at[1:] else ''}" for what, at in exporter.refused.items()
        ]
        raise UnsupportedError("\n".join(["SameDiff has no form for:", *sorted(lines), "Save as .ferrule or .onnx."]))
    return draft.finish(outputs, graph.metadata.get("samediff", {}))
