"""A graph as an ONNX model whose initializers are still arrays."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from ferrule.errors import GraphError, UnsupportedError
from ferrule.formats.onnx.element_types import DTYPES, NAMES, NUMBERS
from ferrule.formats.onnx.export import control, layers, movement, opaque  # noqa: F401 (they register exporters)
from ferrule.formats.onnx.export.arithmetic import is_plain_cast
from ferrule.formats.onnx.export.axis_names import Labels, axis_names
from ferrule.formats.onnx.export.scope import Model, Scope, needed, type_proto
from ferrule.formats.onnx.importer import Application
from ferrule.formats.variables import kind_of, stored_array
from ferrule.ir import Array, Graph, Node, Output, TensorType
from ferrule.ops.elementwise import Bitcast
from ferrule.ops.opaque import Control, Deferred
from ferrule.version import __version__

# The opset that is written, unless the graph has something that came later.
OPSET = 21
_BITCAST_OPSET = 26
_TYPE_OPSETS = {"float4_e2m1fn": 23, "float8_e8m0fnu": 24, "int2": 25, "uint2": 25, "float6_e2m3fn": 28}
_TYPE_OPSETS |= {"float6_e3m2fn": 28}
_NUMBER_BY_NAME = {name: NUMBERS[dtype] for dtype, name in NAMES.items()}


def to_onnx(graph: Graph) -> tuple[ModelProto, dict[str, Array]]:
    for name, value in graph.outputs.items():
        if not name or graph.inputs.get(name, value) != value:
            raise GraphError(f"ONNX cannot tell the output {name!r} from an input, or from none; rename it")
    nodes = list(_all_nodes(graph))
    own_names = {*graph.inputs, *graph.output_names}
    reserved = {name for node in nodes for tensor in node.tensors for name in tensor.names}
    model = Model({"": max(map(_opset_for, nodes), default=OPSET)}, reserved | own_names, set(own_names))
    about = graph.metadata.get("onnx") or {}
    texts = {name: text for name, text, _ in about.get("outputs", ())}
    for name, result in zip(graph.output_names, graph.results, strict=True):
        if number := _parsed(texts.get(name, ""), None).sequence_type.elem_type.tensor_type.elem_type:
            model.item_types[result] = DTYPES[number]
    scope = Scope(model)
    results = dict(zip(graph.output_names, scope.write(graph, list(graph.inputs)), strict=True))
    if model.refused:
        more = [f"and {len(model.refused) - 20} more"] * (len(model.refused) > 20)
        lines = "".join(f"\n  {line}" for line in (*model.refused[:20], *more))
        raise UnsupportedError(f"these nodes cannot be written as ONNX:{lines}\nSave the model as .ferrule instead.")
    for name, written in results.items():
        if name != written:
            scope.nodes.append(helper.make_node("Identity", [written], [name]))

    input_labels, output_labels = axis_names(graph)
    listed = [*about.get("inputs", ()), *about.get("overridable_initializers", ())]
    inputs = [
        _declared(name, value, input_labels[name], listed)
        for name, value in graph.inputs.items()
        if kind_of(value) != "trainable"
    ]
    outputs = [
        _declared(name, value, output_labels[name], about.get("outputs", ())) for name, value in graph.outputs.items()
    ]
    kept = {value.name for value in (*inputs, *outputs)}
    body = helper.make_graph(
        needed(scope.nodes, kept), graph.name or "graph", inputs, outputs, doc_string=about.get("graph_description")
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in model.opsets.items()]
    proto = helper.make_model(body, opset_imports=opsets, producer_name="ferrule", producer_version=__version__)
    proto.ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    _describe(proto, graph.metadata)
    arrays = {name: array for name, value in graph.inputs.items() if (array := stored_array(value)) is not None}
    return proto, {name: array for name, array in (arrays | model.initializers).items() if name in kept}


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes():
        yield node
        for region in node.op.regions if isinstance(node.op, Control) else ():
            yield from _all_nodes(region)


def _opset_for(node: Node) -> int:
    op, needs = node.op, [OPSET]
    needs += [_TYPE_OPSETS.get(tensor.type.dtype.name, 0) for tensor in node.tensors if tensor.type.dtype is not None]
    if isinstance(op, Bitcast) and not is_plain_cast(op, node.sources[0]):
        needs.append(_BITCAST_OPSET)
    if isinstance(op, Deferred) and isinstance(op.expand, Application):
        needs.append(op.expand.context.opsets.get("", 0))
    return max(needs)


def _declared(name: str, value: Output, labels: Labels, listed: Any) -> ValueInfoProto:
    """What ferrule does not know of a type comes from the model that the graph was read from."""
    type = type_proto(value.type, labels)
    if not isinstance(value.type, TensorType):
        for listed_name, text, shape in listed:
            if listed_name == name and text:
                type = _parsed(text, shape or None)
    return helper.make_value_info(name, type)


def _parsed(text: str, shape: Any) -> TypeProto:
    """A type from ONNX Runtime's spelling, such as "seq(map(int64,tensor(float)))"."""
    match re.findall(r"^(\w+)\((?:(\w+),)?(.*)\)$", text):
        case [("tensor", _, element)]:
            return helper.make_tensor_type_proto(_NUMBER_BY_NAME[element], shape)
        case [("seq", _, item)]:
            return helper.make_sequence_type_proto(_parsed(item, None))
        case [("optional", _, item)]:
            return helper.make_optional_type_proto(_parsed(item, shape))
        case [("map", key, item)]:
            return helper.make_map_type_proto(_NUMBER_BY_NAME[key], _parsed(item, []))
    return TypeProto()


def _describe(proto: ModelProto, metadata: dict[str, Any]) -> None:
    about = metadata.get("onnx") or {}
    proto.doc_string, proto.domain = about.get("description", ""), about.get("domain", "")
    if (version := about.get("version", 2**63 - 1)) != 2**63 - 1:
        proto.model_version = version
    texts = {key: value for key, value in metadata.items() if isinstance(key, str) and isinstance(value, str)}
    helper.set_model_props(proto, about.get("custom_metadata_map", {}) | texts)
