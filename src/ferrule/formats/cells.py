"""The cell of a `Recurrence` is a Python function. Files hold the graph that it builds."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Graph, Node, Output, Parameter, Result, Size, TensorType
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Symbol, fresh_symbol
from ferrule.ops.recurrence import Recurrence


@dataclass(frozen=True, eq=False)
class TracedCell:
    """A cell that builds a copy of `graph` on its arguments."""

    graph: Graph

    def __call__(self, *arguments: Output) -> list[Output]:
        values = dict(zip(self.graph.inputs.values(), arguments, strict=True))
        sizes: dict[Symbol, Size] = {}
        for parameter, argument in values.items():
            bind_symbols(parameter.type, argument.type, sizes)
        for node in self.graph.nodes():
            if not isinstance(node.op, Parameter | Result):
                copy = Node(node.op.with_sizes(sizes), [values[source] for source in node.sources])
                values.update(zip(node.outputs, copy.outputs, strict=True))
        return [values[value] for value in self.graph.output_values]


def cell_graph(node: Node) -> Graph:
    """One trip of a recurrence, as a closed graph from states, entries and unchanging values to the next states."""
    op = node.op
    assert isinstance(op, Recurrence)
    symbols: dict[Size, Size] = {}
    inputs = []
    for index, source in enumerate(node.sources):
        shape = source.shape[1:] if op.states <= index < op.states + op.sequences else source.shape
        shape = tuple(size if isinstance(size, int) else symbols.setdefault(size, fresh_symbol()) for size in shape)
        inputs.append(Parameter(str(index), TensorType(source.dtype, shape))())
    return Graph(inputs, {str(index): value for index, value in enumerate(op.cell(*inputs))}, "cell")
