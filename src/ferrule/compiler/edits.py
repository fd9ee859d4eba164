"""The graphs that a program derives from a model. Each function may change the graph that it is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ferrule import ops
from ferrule.compiler.decoder_step import as_decoder_step as as_decoder_step
from ferrule.compiler.feeds import unknown_name
from ferrule.compiler.interface import input_types
from ferrule.compiler.state import Link
from ferrule.errors import GraphError
from ferrule.ir import Graph, Output, Parameter, TensorType, parameter
from ferrule.ir.graph import bind_symbols
from ferrule.ir.sizes import Size, Symbol, as_symbol, fresh_symbol, symbols_in
from ferrule.ops.movement import with_size
from ferrule.ops.opaque import If
from ferrule.ops.sources import Constant
from ferrule.ops.state import Append


def with_constants(graph: Graph, names: Sequence[str]) -> Graph:
    sizes: dict[Symbol, Size] = {}
    for name in names:
        value = graph.inputs.pop(name)
        assert isinstance(value.op, Parameter) and value.op.default is not None
        constant: Output = Constant(value.op.default)()
        if value.type == constant.type:
            for consumer in value.consumers:
                consumer.node.connect(consumer.index, constant)
        else:
            bind_symbols(value.type, constant.type, sizes)
            value.replace(constant)
    # Ops may mention an open size that only those inputs had, and no feed will give it a value now.
    fed = symbols_in(size for v in graph.inputs.values() if isinstance(v.type, TensorType) for size in v.shape)
    if not (sizes := {symbol: size for symbol, size in sizes.items() if symbol not in fed}):
        return graph
    for node in graph.nodes():
        if not node.op.symbols.isdisjoint(sizes):
            node.op = node.op.with_sizes(sizes, {})
    return graph.copy()


def with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    """A graph of the same nodes, whose outputs are the named values."""
    values = graph.values()
    for name in names:
        if name not in values:
            raise unknown_name("value", name, values)
    return Graph(graph.inputs.values(), {name: values[name] for name in names}, graph.name, graph.metadata)


def with_state(graph: Graph, state: Mapping[str, str]) -> Graph:
    """Its metadata lists a `Link` for each input that is kept, as a plain tuple."""
    values = graph.values()
    for name, output in state.items():
        if name not in graph.inputs:
            raise unknown_name("input", name, graph.inputs)
        if output not in values:
            raise unknown_name("value", output, values)
        old, new = graph.inputs[name], values[output]
        if None not in (old.type.dtype, new.type.dtype) and (
            old.dtype != new.dtype or not old.partial_shape.compatible(new.partial_shape)
        ):
            raise GraphError(f"{output!r} is {new.type}, so it cannot feed {name!r}, which is {old.type}")
    shown = {name: value for name, value in graph.outputs.items() if name not in state.values()}
    kept = {f"next {name}": values[output] for name, output in state.items()}
    graph = Graph(graph.inputs.values(), shown | kept, graph.name, graph.metadata)
    capacity = fresh_symbol("capacity")
    graph.metadata["state"] = [
        tuple(_link(graph, name, index, capacity)) for index, name in enumerate(state, len(shown))
    ]
    return graph


def _link(graph: Graph, name: str, index: int, capacity: Size) -> Link:
    old, result = graph.inputs[name], graph.results[index]
    assert isinstance(old.op, Parameter)
    new, link = result.sources[0], Link(name, f"next {name}", tuple(input_types([old.op])[name]))
    if isinstance(new.op, If):
        # A merged decoder's later steps return an empty constant in place of the encoder's cache.
        given = [region.output_values[new.index].op for region in new.op.regions]
        return link._replace(skips_empty=any(isinstance(op, Constant) and not op.value.size for op in given))
    if not isinstance(new.op, ops.Concat) or new.node.sources[0] != old or len(new.node.sources) < 2:
        return link
    axis, length = new.op.axis, old.shape[new.op.axis]
    if as_symbol(length) is None or getattr(old.op, "default", None) is not None:
        return link
    buffer = parameter(name, old.dtype, with_size(old.shape, axis, capacity))
    added = ops.concat(new.node.sources[1:], axis)
    new.replace(Append(axis, length)(buffer, added))
    old.replace(ops.narrow(buffer, axis, 0, length))
    result.input(0).replace_source_output(added)
    graph.inputs[name], graph.inputs[link.marker] = buffer, parameter(link.marker, np.uint8, (length, 0))
    return link._replace(axis=axis)
