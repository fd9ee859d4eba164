"""Nodes of an imported model that could not be built yet. They go out as they came in, moved to the model's opset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, defs, helper, numpy_helper

from ferrule.formats.onnx.export.scope import Inexpressible, Scope
from ferrule.formats.onnx.importer import Application, Context, with_attributes
from ferrule.formats.onnx.records import Declared, GraphRecord, NodeRecord
from ferrule.formats.onnx.registry import find_entry
from ferrule.formats.onnx.schemas import declared_proto
from ferrule.ir import Output

# All that changed in these is that an attribute became an input, or that they broadcast as NumPy does.
_SAME_MEANING = frozenset(
    """Add And Div Equal Greater Less Mul Or Pow ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape Slice Split Squeeze Sub Unsqueeze Xor""".split()  # noqa: SIM905
)
_RUNTIME_DOMAINS = ("com.microsoft",)


def foreign_node(scope: Scope, application: Application, inputs: Sequence[Output]) -> list[str]:
    node, given = application.node, iter(inputs)
    values = [scope.name(next(given)) if present else "" for present in application.present]
    captured = dict(zip(node.captures, values[len(node.inputs) :], strict=True))
    return _write(scope, node, values[: len(node.inputs)], captured, application.context)


def _write(scope: Scope, node: NodeRecord, inputs: list[str], names: Mapping[str, str], context: Context) -> list[str]:
    if function := context.functions.get((node.domain, node.op_type, node.overload)):
        body = with_attributes(function.body, {**function.defaults, **node.attributes}, len(node.outputs))
        own = [name for name, _ in body.inputs]
        inner = Context({**context.opsets, **function.opsets}, context.functions)
        return _write_nodes(
            scope, body, {**names, **dict.fromkeys(own, ""), **dict(zip(own, inputs, strict=False))}, inner
        )
    attributes = {name: value for name, value in node.attributes.items() if not name.startswith("__")}
    old = context.opsets.get(node.domain, 1)
    new = scope.model.opsets.setdefault(node.domain, old)
    if defs.has(node.op_type, new, node.domain):
        _move_to_opset(scope, node, inputs, attributes, old, new)
    elif node.domain not in _RUNTIME_DOMAINS:
        raise Inexpressible(f"its input types show only at run time, and {node.op_type} is no op of ONNX's")
    converted = [_attribute(scope, name, value, names, context) for name, value in attributes.items()]
    outputs = scope.emit_many(node.op_type, len(node.outputs), *inputs, domain=node.domain)
    scope.nodes[-1].attribute.extend(converted)
    return outputs


def _move_to_opset(
    scope: Scope, node: NodeRecord, inputs: list[str], attributes: dict[str, Any], old: int, new: int
) -> None:
    schema = defs.get_schema(node.op_type, new, node.domain)
    is_alike = find_entry(node.domain, node.op_type, old) is find_entry(node.domain, node.op_type, new)
    is_last_axis = node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and attributes.get("axis") == -1
    places = {formal.name: place for place, formal in enumerate(schema.inputs)}
    moved = attributes.keys() - schema.attributes.keys()
    fits = all(name in places and np.array(attributes[name]).dtype.kind == "i" for name in moved)
    if schema.deprecated or not fits or not (is_alike or is_last_axis or node.op_type in _SAME_MEANING):
        raise Inexpressible(f"its input types show only at run time, and it changed between opsets {old} and {new}")
    for name in sorted(moved):
        inputs += [""] * (places[name] + 1 - len(inputs))
        inputs[places[name]] = scope.constant(attributes.pop(name))
    if node.op_type == "Split" and not any(inputs[1:]):
        attributes.setdefault("num_outputs", len(node.outputs))


def _attribute(scope: Scope, name: str, value: Any, names: Mapping[str, str], context: Context) -> AttributeProto:
    if isinstance(value, GraphRecord):
        value = _region(scope, value, names, context)
    elif isinstance(value, Declared):
        value = declared_proto(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value)
    is_empty = isinstance(value, tuple) and not value
    return helper.make_attribute(name, value, attr_type=AttributeProto.INTS if is_empty else None)


def _region(scope: Scope, graph: GraphRecord, names: Mapping[str, str], context: Context) -> GraphProto:
    inner, model = Scope(scope.model), scope.model
    inputs = [(name, model.new_name("carried"), declared) for name, declared in graph.inputs]
    results = _write_nodes(inner, graph, {**names, **{old: new for old, new, _ in inputs}}, context)
    outputs = [
        (inner.emit("Identity", name), declared) for name, (_, declared) in zip(results, graph.outputs, strict=True)
    ]
    given, made = (
        [helper.make_value_info(row[-2], declared_proto(row[-1])) for row in rows] for rows in (inputs, outputs)
    )
    return helper.make_graph(inner.nodes, model.new_name("region"), given, made)


def _write_nodes(scope: Scope, graph: GraphRecord, outer: Mapping[str, str], context: Context) -> list[str]:
    names = dict(outer)
    for name, array in graph.initializers.items():
        names[name] = scope.model.new_name("constant")
        scope.model.initializers[names[name]] = array
    for node in graph.nodes:
        inputs = [names[name] if name else "" for name in node.inputs]
        names.update(zip(node.outputs, _write(scope, node, inputs, names, context), strict=True))
    return [names[name] for name, _ in graph.outputs]
