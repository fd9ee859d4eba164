"""A graph's put-off ND4J ops as plain ones, for formats that cannot keep them."""

from __future__ import annotations

from ferrule.formats.samediff.operations import deferred_operation
from ferrule.formats.variables import stored_array
from ferrule.ir import Graph, Node, OpaqueType, Output, Parameter, Size, Undecided
from ferrule.ir.graph import Result, bind_symbols
from ferrule.ir.node import ancestors, originating
from ferrule.ir.sizes import Symbol
from ferrule.ir.types import type_of
from ferrule.ops.known import UnknownValue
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
        if not deciding:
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
        if isinstance(op, Parameter) and op.default is not None and isinstance(op.type, OpaqueType):
            op = Constant(op.default) if op.label in frozen else Parameter(op.label, type_of(op.default), op.default)
        with originating(node.origins):
            try:
                results = node.op.expand(*sources) if deferred_operation(node) else None  # type: ignore[attr-defined]
            except UnknownValue as question:
                read = [each.output() for each in ancestors([question.value.node]) if isinstance(each.op, Parameter)]
                if all(stored_array(value) is not None for value in read):
                    deciding |= {value.op.label for value in read} - frozen  # type: ignore[attr-defined]
            except Undecided:
                pass
            for old, new in zip(node.outputs, results or Node(op, sources).outputs, strict=True):
                values[old] = new
                new.tensor.names += old.tensor.names
                new.rt_info.update(old.rt_info)
                if op.opaque:
                    bind_symbols(old.type, new.type, sizes)
    return deciding
