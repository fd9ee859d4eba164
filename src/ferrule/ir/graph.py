"""A graph: named inputs, named outputs, and whatever the outputs depend on."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from ferrule.errors import GraphError
from ferrule.ir.node import Node, Op, Output, ancestors, originating
from ferrule.ir.sizes import Call, Expression, Size, Symbol, as_symbol, fresh_symbol, symbol
from ferrule.ir.types import Array, TensorType, Type


@dataclass(frozen=True, eq=False)
class Parameter(Op):
    """An input of a graph. One with a `default` is a constant until it is fed."""

    label: str
    type: Type
    default: Array | None = field(default=None, repr=False)
    pure: ClassVar[bool] = False
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self) -> Type:
        return self.type


@dataclass(frozen=True)
class Result(Op):
    """An output of a graph. It is a consumer like any other, so rewrites cannot lose the value."""

    label: str
    opaque: ClassVar[bool] = True
    pure: ClassVar[bool] = False

    def infer(self, value: Type) -> tuple[()]:
        return ()


def parameter(name: str, dtype: DTypeLike, shape: Sequence[Size | str | None]) -> Output:
    """A graph input. A size is an integer, a name (equal names are equal sizes) or None for any size."""
    sizes = [symbol(size) if isinstance(size, str) else fresh_symbol() if size is None else size for size in shape]
    if not all(isinstance(size, Expression) or (isinstance(size, int | np.integer) and size >= 0) for size in sizes):
        raise GraphError(f"input {name!r} has the shape {shape}; give whole numbers from 0 up, names or None")
    exact = tuple(size if isinstance(size, Expression) else int(size) for size in sizes)
    return Parameter(name, TensorType(np.dtype(dtype), exact))().named(name)


class Graph:
    """A function from named inputs to named outputs."""

    def __init__(
        self,
        inputs: Iterable[Output],
        outputs: Mapping[str, Output] | Iterable[tuple[str, Output]],
        name: str = "",
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.metadata = dict(metadata or {})
        self.inputs: dict[str, Output] = {}
        for value in inputs:
            if not isinstance(value, Output) or not isinstance(value.op, Parameter):
                raise GraphError(f"{value!r} cannot be a graph input; make inputs with parameter()")
            if self.inputs.setdefault(value.op.label, value) != value:
                raise GraphError(f"two inputs are named {value.op.label!r}; rename one")
        pairs = outputs.items() if isinstance(outputs, Mapping) else outputs
        self.results = [Node(Result(label), [value]) for label, value in pairs]
        self.nodes()

    @property
    def output_names(self) -> list[str]:
        return [node.op.label for node in self.results if isinstance(node.op, Result)]

    @property
    def output_values(self) -> list[Output]:
        return [node.sources[0] for node in self.results]

    @property
    def outputs(self) -> dict[str, Output]:
        return dict(zip(self.output_names, self.output_values, strict=True))

    def nodes(self) -> list[Node]:
        """Every node, each after those that it depends on: parameters first, and results included."""
        declared = [value.node for value in self.inputs.values()]
        order = ancestors([*declared, *self.results])
        if any(node.edits for node in order):
            from ferrule.ir.editing import follow_edits

            follow_edits(self)
            order = ancestors([*declared, *self.results])
        for node in order[len(declared) :]:
            if isinstance(node.op, Parameter):
                raise GraphError(f"the outputs depend on {node.op.label!r}, which is not among the graph's inputs")
        for node in declared:
            if self not in _graphs.get(node, ()):
                _graphs.setdefault(node, weakref.WeakSet()).add(self)
        return order

    def values(self) -> dict[str, Output]:
        """Every value that has a name."""
        named = {name: value for node in self.nodes() for value in node.outputs for name in value.tensor.names}
        return named | self.inputs | self.outputs

    def shape_relevant_inputs(self) -> list[str]:
        """The inputs whose values, and not only shapes, decide some shape in the graph."""
        reached: set[Node] = set()
        for node in reversed(self.nodes()):
            for handle in node.inputs:
                if handle.is_relevant_to_shapes or (node in reached and handle.is_relevant_to_values):
                    reached.add(handle.source.node)
        return [name for name, value in self.inputs.items() if value.node in reached]

    def copy(self) -> Graph:
        """A graph with nodes of its own. Ops and weights are immutable, so they are shared."""
        return _rebuild(*self.__reduce__()[1])

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        # A flat list, because pickle would recurse once for every edge of a deep graph.
        position: dict[Node, int] = {}
        records = []
        for node in self.nodes():
            position[node] = len(position)
            sources = [(position[source.node], source.index) for source in node.sources]
            tensors = [(tensor.type, tensor.names, tensor.rt_info) for tensor in node.tensors]
            records.append((node.op, sources, tensors, node.origins, node.rt_info, node.input_info))
        return _rebuild, (records, self.name, self.metadata)

    def __str__(self) -> str:
        numbers: dict[Output, str] = {}
        lines = [f"graph {self.name!r}"]
        for node in self.nodes():
            numbers.update({output: f"%{len(numbers) + output.index}" for output in node.outputs})
            results = ", ".join(f"{numbers[output]}: {output.type}" for output in node.outputs)
            shown = [f"{f.name}={getattr(node.op, f.name)}" for f in dataclasses.fields(node.op) if f.repr]
            arguments = ", ".join([numbers[source] for source in node.sources] + shown)
            lines.append(f"  {results}{' = ' if results else ''}{node.op.name}({arguments})")
        return "\n".join(lines)


# For each input, the graphs that have listed it. An edit of the input reaches their other nodes through this.
_graphs: weakref.WeakKeyDictionary[Node, weakref.WeakSet[Graph]] = weakref.WeakKeyDictionary()


def graphs_with_input(node: Node) -> list[Graph]:
    return list(_graphs.get(node, ()))


def bind_symbols(declared: Type, actual: Type, sizes: dict[Symbol, Any]) -> None:
    """Learn the symbols that stand alone in `declared` from the sizes of `actual`."""
    if isinstance(declared, TensorType) and isinstance(actual, TensorType):
        for size, value in zip(declared.shape, actual.shape, strict=False):
            if (found := as_symbol(size)) is not None:
                sizes.setdefault(found, value)


def _rebuild(records: list[tuple[Any, ...]], name: str, metadata: dict[str, Any]) -> Graph:
    nodes: list[Node] = []
    sizes: dict[Symbol, Size] = {}
    memo: dict[Call, Size] = {}
    for op, sources, tensors, origins, rt_info, input_info in records:
        if sizes and not op.symbols.isdisjoint(sizes):
            op = op.with_sizes(sizes, memo)
        with originating(origins):
            node = Node(op, [Output(nodes[position], index) for position, index in sources])
        node.rt_info, node.input_info = dict(rt_info), {index: dict(info) for index, info in input_info.items()}
        for tensor, (old_type, names, info) in zip(node.tensors, tensors, strict=True):
            tensor.names, tensor.rt_info = list(names), dict(info)
            if op.opaque:
                bind_symbols(old_type, tensor.type, sizes)
        nodes.append(node)
    graph = Graph([node.output() for node in nodes if isinstance(node.op, Parameter)], {}, name, metadata)
    graph.results = [node for node in nodes if isinstance(node.op, Result)]
    return graph
