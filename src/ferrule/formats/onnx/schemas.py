"""Function bodies from ONNX's schemas, for standard ops that have no entry.

The onnx package is slow to import, so that waits until a model has such an op.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from ferrule.errors import ModelError, UnsupportedError
from ferrule.forking import no_fork
from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.formats.onnx.reader import Reader
from ferrule.formats.onnx.records import Declared, FunctionRecord, GraphRecord, NodeRecord
from ferrule.formats.onnx.wire import Message
from ferrule.ir import Array, Output


@cache
def _schema(domain: str, op_type: str, opset: int) -> Any:
    with no_fork():
        from onnx import defs

    return defs.get_schema(op_type, opset, domain) if 0 < opset < 2**31 and defs.has(op_type, opset, domain) else None


def has_function_body(domain: str, op_type: str, opset: int) -> bool:
    schema = _schema(domain, op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def function_body(node: NodeRecord, opset: int, inputs: Sequence[Output | None]) -> FunctionRecord:
    """Raises `Undecided` if the body depends on types that are not known yet."""
    if not has_function_body(node.domain, node.op_type, opset):
        raise UnsupportedError(f"{node.op_type} is not supported in opset {opset}")
    schema = _schema(node.domain, node.op_type, opset)
    if unknown := node.attributes.keys() - schema.attributes.keys():
        raise UnsupportedError(f"it takes no attribute {min(unknown)!r}")
    if schema.has_function:
        encoded = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
    else:
        encoded = schema.get_context_dependent_function_with_opset_version(
            _nearest(schema.context_dependent_function_opset_versions, opset),
            _node_proto(node).SerializeToString(),
            [b"" if value is None else declared_proto(_as_declared(value)).SerializeToString() for value in inputs],
        )
    reader = Reader()
    function = reader.function(Message(encoded))
    if not function.body.outputs:
        raise ModelError("ONNX does not define it for these attributes and input types")
    defaults = [attribute.default_value for attribute in schema.attributes.values()]
    function.defaults = dict(reader.attribute(value.SerializeToString(), 0) for value in defaults if value.type)
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _as_declared(value: Output) -> Declared:
    return Declared("tensor", value.dtype, tuple(size if isinstance(size, int) else None for size in value.shape))


def declared_proto(declared: Declared) -> Any:
    from onnx import TypeProto, helper

    if declared.kind != "tensor" or declared.dtype is None:
        return TypeProto()
    return helper.make_tensor_type_proto(NUMBERS[declared.dtype], declared.shape)


def _tensor_proto(array: Array, name: str = "") -> Any:
    from onnx import numpy_helper

    return numpy_helper.from_array(array, name)


def _graph_proto(graph: GraphRecord) -> Any:
    from onnx import helper

    inputs, outputs = (
        [helper.make_value_info(name, declared_proto(declared)) for name, declared in pairs]
        for pairs in (graph.inputs, graph.outputs)
    )
    initializers = [_tensor_proto(array, name) for name, array in graph.initializers.items()]
    return helper.make_graph(list(map(_node_proto, graph.nodes)), graph.name, inputs, outputs, initializers)


def _node_proto(node: NodeRecord) -> Any:
    from onnx import AttributeProto, helper

    proto = helper.make_node(node.op_type, node.inputs, node.outputs, domain=node.domain)
    for name, value in node.attributes.items():
        if isinstance(value, GraphRecord):
            value = _graph_proto(value)
        elif hasattr(value, "dtype"):
            value = _tensor_proto(value)
        is_empty = isinstance(value, tuple) and not value
        proto.attribute.append(helper.make_attribute(name, value, attr_type=AttributeProto.INTS if is_empty else None))
    return proto
