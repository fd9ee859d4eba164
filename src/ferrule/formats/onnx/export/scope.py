"""An ONNX graph that is being written: its nodes, the names of values, and sizes as tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, TypeProto, helper

from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.ir import Array, DType, Graph, Node, Op, Output, Parameter, Result, Size, TensorType, Type, Undecided
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Call, Expression, Symbol, as_symbol, bounds
from ferrule.ir.types import INT64
from ferrule.ops.composite import Composite

# Given the scope, the op and its inputs, it gives for each result a name, or a value that means the same.
Written = str | Output
Exporter = Callable[..., Written | Sequence[Written]]
AnyExporter = TypeVar("AnyExporter", bound=Exporter)
EXPORTERS: dict[type[Op], Exporter] = {}


class Inexpressible(Exception):
    """ONNX has no way to say this."""


def exports(*kinds: type[Op]) -> Callable[[AnyExporter], AnyExporter]:
    def register(exporter: AnyExporter) -> AnyExporter:
        EXPORTERS.update(dict.fromkeys(kinds, exporter))
        return exporter

    return register


@dataclass
class Model:
    """What all graphs of a model share. Initializers go into the outermost, where every region sees them."""

    opsets: dict[str, int]
    # The model's own names, which are not given to anything else, and those that have been given out.
    reserved: set[str]
    taken: set[str] = field(default_factory=set)
    initializers: dict[str, Array] = field(default_factory=dict)
    constants: dict[Any, str] = field(default_factory=dict)
    # The element types of the outputs that are sequences, as far as the original model declared them.
    item_types: dict[Node, DType] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    numbers: itertools.count[int] = field(default_factory=itertools.count)

    def new_name(self, stem: str) -> str:
        return next(name for number in self.numbers if (name := f"{stem}_{number}") not in self.reserved)

    def claim(self, names: Iterable[str]) -> str | None:
        name = next((name for name in names if name and name not in self.taken), None)
        self.taken.update([name] if name else [])
        return name


class Scope:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.nodes: list[NodeProto] = []
        self.names: dict[Output, str] = {}
        self.written: set[Node] = set()
        # For each symbol, a value and its axis that has this size.
        self.axes: dict[Symbol, tuple[Output, int]] = {}
        self.sizes: dict[Any, str] = {}
        self.convolutions: dict[Output, NodeProto] = {}
        # The node that is being written.
        self.node: Node

    def emit(self, op_type: str, *inputs: Written, **attributes: Any) -> str:
        return self.emit_many(op_type, 1, *inputs, **attributes)[0]

    def emit_many(
        self, op_type: str, count: int, /, *inputs: Written, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [self.name(value) for value in inputs]
        outputs = [self.model.new_name(op_type) for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, outputs[0], domain=domain or None, **attributes))
        return outputs

    def name(self, value: Written) -> str:
        """The name of a value, which is written first if an exporter has only just built it."""
        if isinstance(value, str):
            return value
        for node in ancestors([value.node], self.written):
            self._write(node)
        return self.names[value]

    def bind(self, value: Output, name: str) -> None:
        self.names[value] = name
        self.written.add(value.node)
        if isinstance(value.type, TensorType) and (value.op.opaque or isinstance(value.op, Parameter)):
            for axis, size in enumerate(value.shape):
                if (symbol := as_symbol(size)) is not None:
                    self.axes.setdefault(symbol, (value, axis))

    def write(self, graph: Graph, inputs: Sequence[str]) -> list[str]:
        """Add the nodes of `graph`, and give the names of its outputs."""
        for value, name in zip(graph.inputs.values(), inputs, strict=True):
            self.bind(value, name)
        for node in graph.nodes():
            if node not in self.written and not isinstance(node.op, Result):
                self._write(node, keep_names=True)
        return [self.names[value] for value in graph.output_values]

    def _write(self, node: Node, keep_names: bool = False) -> None:
        outer, self.node, count = getattr(self, "node", node), node, len(self.nodes)
        try:
            with originating(node.origins):
                if (exporter := EXPORTERS.get(type(node.op))) is not None:
                    results = exporter(self, node.op, *node.sources)
                elif isinstance(node.op, Composite):
                    results = node.op.decompose(*node.sources)
                else:
                    raise Inexpressible("ONNX has no such op")
                names = [self.name(each) for each in ([results] if isinstance(results, Written) else results)]
        except (Inexpressible, Undecided) as error:
            self.model.refused.append(f"{node}: {error}")
            names = [self.model.new_name("refused") for _ in node.outputs]
        self.node = outer
        for value, name in zip(node.outputs, names, strict=True):
            is_new = len(self.nodes) > count and name in self.nodes[-1].output and names.count(name) == 1
            if keep_names and is_new and name not in self.sizes.values():
                name = self._renamed(name, value)
            self.bind(value, name)

    def _renamed(self, name: str, value: Output) -> str:
        """Give a result of the last node its value's name. The ops that stood in for the value are done with."""
        outputs = self.nodes[-1].output
        outputs[list(outputs).index(name)] = name = self.model.claim(value.tensor.names) or name
        return name

    def region(
        self, inputs: Sequence[tuple[str, Type]], build: Callable[[Scope], Iterable[tuple[str, Type]]]
    ) -> GraphProto:
        inner = Scope(self.model)
        # A region must make its outputs itself, and each only once.
        outputs = [(inner.emit("Identity", name), type) for name, type in list(build(inner))]
        given, made = (
            [helper.make_value_info(name, type_proto(type)) for name, type in each] for each in (inputs, outputs)
        )
        return helper.make_graph(
            needed(inner.nodes, {name for name, _ in outputs}), self.model.new_name("region"), given, made
        )

    def constant(self, value: Any, dtype: DTypeLike = INT64) -> str:
        array = np.array(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.model.constants:
            self.model.initializers[self.model.constants.setdefault(key, self.model.new_name("constant"))] = array
        return self.model.constants[key]

    def cast(self, value: Written, dtype: DTypeLike) -> str:
        if isinstance(value, Output) and value.type.dtype == dtype:
            return self.name(value)
        return self.emit("Cast", value, to=NUMBERS[np.dtype(dtype)])

    def vector(self, sizes: Iterable[Size]) -> str:
        """Sizes as an int64 vector."""
        sizes = tuple(sizes)
        if not any(isinstance(size, Expression) for size in sizes):
            return self.constant(sizes)
        if sizes not in self.sizes:
            first = sizes[0]
            if len(sizes) == 1 and isinstance(first, Expression):
                self.sizes[sizes] = self._polynomial(first)
            else:
                self.sizes[sizes] = self.emit("Concat", *(self.vector([size]) for size in sizes), axis=0)
        return self.sizes[sizes]

    def scalar(self, size: Size) -> str:
        return self.emit("Squeeze", self.vector([size])) if isinstance(size, Expression) else self.constant(size)

    def _polynomial(self, size: Expression) -> str:
        terms = []
        for monomial, coefficient in sorted(size.terms, key=lambda term: sorted(map(str, term[0]))):
            factors = [self._atom(atom) for atom, power in sorted(monomial, key=str) for _ in range(power)]
            factors += [self.constant([coefficient])] if coefficient != 1 or not factors else []
            terms.append(reduce(lambda a, b: self.emit("Mul", a, b), factors))
        return reduce(lambda a, b: self.emit("Add", a, b), terms)

    def _atom(self, atom: Symbol | Call) -> str:
        if atom not in self.sizes:
            self.sizes[atom] = self._symbol(atom) if isinstance(atom, Symbol) else self._call(atom)
        return self.sizes[atom]

    def _symbol(self, symbol: Symbol) -> str:
        if symbol not in self.axes:
            raise Inexpressible(f"no input has an axis of the size {symbol}")
        value, axis = self.axes[symbol]
        return self.emit("Shape", value, start=axis, end=axis + 1)

    def _call(self, call: Call) -> str:
        arguments = [self.vector([size]) for size in call.arguments]
        match call.function:
            case "min" | "max":
                return self.emit(call.function.title(), *arguments)
            case "broadcast":  # The largest, unless one is zero.
                return self.emit("Mul", self.emit("Max", *arguments), self.emit("Min", *arguments, self.constant([1])))
            case "if_zero":
                return self.emit("Where", self.emit("Equal", arguments[0], self.constant([0])), *arguments[1:])
        if any(bounds(size)[0] < 0 for size in call.arguments):  # Div rounds toward zero, and a size rounds down.
            arguments[0] = self.emit("Sub", arguments[0], self.emit("Mod", *arguments))
        return self.emit("Div", *arguments)


def needed(nodes: Sequence[NodeProto], wanted: set[str]) -> list[NodeProto]:
    """The nodes that the `wanted` names depend on. All that they read is added to those."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.output):
            kept.append(node)
            wanted.update(node.input)
            for region in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                wanted.update(value.name for value in region.output)
                needed(region.node, wanted)
    return kept[::-1]


def type_proto(type: Type, labels: Sequence[str | None] = ()) -> TypeProto:
    """As much of a tensor's type as is known. Of a container, nothing."""
    if isinstance(type, TensorType):
        sizes = [
            label if isinstance(size, Expression) else int(size)
            for size, label in zip(type.shape, labels or [None] * type.rank, strict=True)
        ]
        return helper.make_tensor_type_proto(NUMBERS[type.dtype], sizes)
    if type.kind == "tensor" and type.dtype is not None:
        return helper.make_tensor_type_proto(NUMBERS[type.dtype], None)
    return TypeProto()
