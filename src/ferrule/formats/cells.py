"""The cell of a `Recurrence` is a Python function. Files hold the graph that it builds."""

from __future__ import annotations

from ferrule.ir import Graph, Node, TensorType
from ferrule.ops.recurrence import Recurrence, cell_parameters


def cell_graph(node: Node) -> Graph:
    """One trip of a recurrence, as a closed graph from states, entries and unchanging values to the next states."""
    op = node.op
    assert isinstance(op, Recurrence)
    inputs = cell_parameters(
        TensorType(source.dtype, source.shape[1:] if op.states <= index < op.states + op.sequences else source.shape)
        for index, source in enumerate(node.sources)
    )
    return Graph(inputs, {str(index): value for index, value in enumerate(op.cell(*inputs))}, "cell")
