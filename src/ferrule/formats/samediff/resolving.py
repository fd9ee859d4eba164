"""A graph's put-off ND4J ops as plain ones, for formats that cannot keep them."""

from __future__ import annotations

from collections.abc import Sequence

from ferrule.formats.samediff.operations import deferred_operation
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, Size, Undecided
from ferrule.ir.graph import Result, bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Symbol
from ferrule.ir.types import type_of
from ferrule.ops.known import SMALL, UnknownValue
from ferrule.ops.opaque import Deferred
from ferrule.ops.sources import Constant


def resolved(graph: Graph) -> Graph:
    """Inputs of unknown rank get the shape of their stored value, and those that decide a shape become constants."""
    nodes = graph.nodes()
    if not any(map(deferred_operation, nodes)):
        return graph
    frozen: set[str] = set()
    while True:
        values: dict[Output, Output] = {}
        deciding = _rebuild(nodes, frozen, values)
        if deciding <= frozen:
            inputs = [values[value] for name, value in graph.inputs.items() if name not in frozen]
            outputs = {name: values[value] for name, value in graph.outputs.items()}
            return Graph(inputs, outputs, graph.name, graph.metadata)
        frozen |= deciding


def _rebuild(nodes: list[Node], frozen: set[str], values: dict[Output, Output]) -> set[str]:
    """Fills `values`, and returns the names of more inputs that would let an op be expanded if they were constants."""
    deciding: set[str] = set()
    sizes: dict[Symbol, Size] = {}
    for node in nodes:
        op, sources, results = node.op.with_sizes(sizes), [values[source] for source in node.sources], None
        if isinstance(op, Result):
            continue
        if isinstance(op, Parameter) and op.default is not None:
            type = type_of(op.default) if isinstance(op.type, OpaqueType) else op.type
            op = Constant(op.default) if op.label in frozen else Parameter(op.label, type, op.default)
        with originating(node.origins):
            try:
                if isinstance(op, Deferred) and deferred_operation(node):
                    results = op.expand(*sources)
                    # A range whose length is open leaves the shapes that are made from it open too.
                    deciding |= _settings_behind(sources) if op.label == "range" else set()
            except UnknownValue as question:
                deciding |= _settings_behind([question.value])
            except Undecided:
                pass
            for old, new in zip(node.outputs, results or Node(op, sources).outputs, strict=True):
                values[old] = new
                new.tensor.names += old.tensor.names
                new.rt_info.update(old.rt_info)
                if op.opaque:
                    bind_symbols(old.type, new.type, sizes)
    return deciding


def _settings_behind(values: Sequence[Output]) -> set[str]:
    """The inputs that `values` are computed from, if all of them are small and have a stored value."""
    read = [node.op for node in ancestors(value.node for value in values) if isinstance(node.op, Parameter)]
    return (
        {op.label for op in read} if all(op.default is not None and op.default.size <= SMALL for op in read) else set()
    )
