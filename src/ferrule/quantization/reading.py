"""From any model that ferrule reads to a `Model` of a recent enough opset."""

from __future__ import annotations

import os
from collections import ChainMap
from collections.abc import Mapping
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, TensorProto, helper, inliner, numpy_helper, version_converter

from ferrule import api
from ferrule.errors import UnsupportedError
from ferrule.formats.detection import format_of
from ferrule.formats.onnx import load_onnx
from ferrule.formats.onnx.element_types import NUMBERS
from ferrule.formats.onnx.export.model import to_onnx
from ferrule.formats.onnx.export.ranks import with_ranks
from ferrule.formats.onnx.reader import data_folders
from ferrule.formats.onnx.tensors import TensorReader
from ferrule.formats.onnx.wire import Message
from ferrule.ir import Array, Graph, TensorType
from ferrule.quantization.model import Model, Names, attribute, graphs_in, is_op, readers_in, refill, subgraphs

# The opset's converter is shown no larger constants than this, only their types.
_SMALL = 256


def read(source: Any) -> Model:
    """`source` is a path, bytes, an `onnx.ModelProto` or a `Graph`, and is left as it is."""
    is_path = isinstance(source, str | os.PathLike)
    if not isinstance(source, Graph | ModelProto) and format_of(source) != "onnx":
        source = api.load(source)
    if isinstance(source, Graph):
        proto, arrays = to_onnx(with_ranks(source))
        _name_last_axes(proto, source)
        return _gathered(proto, dict(arrays), TensorReader())
    graph = load_onnx(source)  # It explains a damaged model, and refuses what could not be run afterwards.
    proto = ModelProto()
    if isinstance(source, ModelProto):
        proto.CopyFrom(source)
    else:
        proto.ParseFromString(Path(source).read_bytes() if is_path else bytes(source))
    _name_last_axes(proto, graph)
    del graph
    if proto.functions:
        proto = inliner.inline_local_functions(proto)
    return _gathered(proto, {}, TensorReader(data_folders(Path(source)) if is_path else ()))


def _name_last_axes(proto: ModelProto, graph: Graph) -> None:
    """The opset's converter wraps a softmax in reshapes unless it can tell that the axis is the last."""
    values = graph.values()
    for node in proto.graph.node:
        if is_op(node, "Softmax", "LogSoftmax", "Hardmax") and (x := values.get(node.input[0])) is not None:
            default = 1 if _opset(proto) < 13 else -1
            if isinstance(x.type, TensorType) and attribute(node, "axis", default) == x.rank - 1:
                refill(node.attribute, [helper.make_attribute("axis", -1)])


def _gathered(proto: ModelProto, arrays: dict[str, Array], tensors: TensorReader) -> Model:
    """Move every constant into `arrays`, under a name that no other has."""
    model, main = Model(proto, arrays), proto.graph
    names, readers = Names(model), readers_in(main)
    inner_names = {name for node in main.node for name in _defined_inside(node)}

    def elements(tensor: TensorProto) -> Array:
        return tensors.dense(Message(tensor.SerializeToString()))

    def gather(graph: GraphProto, renamed: ChainMap[str, str]) -> None:
        inputs = {value.name for value in graph.input}
        stored = [(tensor.name, tensor) for tensor in graph.initializer if tensor.name not in inputs]
        defaults = [numpy_helper.from_array(elements(t), t.name) for t in graph.initializer if t.name in inputs]
        nodes = []
        for node in graph.node:
            if is_op(node, "Constant") and node.attribute[0].name == "value":
                stored.append((node.output[0], node.attribute[0].t))
            else:
                nodes.append(node)
        renamed.update({name: name for name in (*inputs, *(name for node in nodes for name in node.output))})
        outputs = {value.name for value in graph.output}
        for name, tensor in stored:
            new = name if graph is main and name not in outputs and name not in inner_names else names.new(name)
            arrays[new], renamed[name] = elements(tensor), new
            if name in outputs:
                nodes.append(helper.make_node("Identity", [new], [name]))
        for node in nodes:
            refill(node.input, (renamed.get(name, name) for name in node.input))
            for found in node.attribute:
                if found.t.data_location == TensorProto.EXTERNAL:
                    found.t.CopyFrom(numpy_helper.from_array(elements(found.t)))
            for inner in subgraphs(node):
                gather(inner, renamed.new_child())
        refill(graph.initializer, defaults)
        refill(graph.node, _in_order(nodes))

    # Old files list every initializer as an input, and some newer ones do too. Weights cannot stay open to feeding.
    stored = {tensor.name for tensor in main.initializer} | arrays.keys()
    fixed = {name for name in stored if proto.ir_version < 4 or _is_weight(name, readers) or name in arrays}
    refill(main.input, (value for value in main.input if value.name not in fixed))
    proto.ir_version = max(proto.ir_version, 4)
    gather(main, ChainMap())
    _name_nodes(main, names)
    return model.copy()  # A protobuf keeps the memory of what was removed from it.


def _defined_inside(node: onnx.NodeProto) -> set[str]:
    """The inputs and results in a node's subgraphs, which hide any outer value of the same name."""
    graphs = [graph for inner in subgraphs(node) for graph in graphs_in(inner)]
    results = {name for graph in graphs for inner in graph.node for name in inner.output}
    return results.union(value.name for graph in graphs for value in graph.input)


def _is_weight(name: str, readers: Mapping[str, list[onnx.NodeProto | None]]) -> bool:
    return any(
        node is not None
        and (
            (is_op(node, "Conv", "Gemm", "MatMul", "BatchNormalization") and name != node.input[0])
            or (is_op(node, "Gather") and name == node.input[0])
        )
        for node in readers.get(name, ())
    )


def _in_order(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """ONNX asks for sorted nodes, but runtimes take any order, and so some tools write it."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    needs = {}
    for position, node in enumerate(nodes):
        captured = {name for inner in subgraphs(node) for name in readers_in(inner)} - _defined_inside(node)
        read = [*node.input, *captured]
        needs[position] = {makers[name] for name in read if name in makers}
    if all(need < position for position, earlier in needs.items() for need in earlier):
        return nodes
    return [nodes[position] for position in TopologicalSorter(needs).static_order()]


def _name_nodes(main: GraphProto, names: Names) -> None:
    """A layer is known by its node's name, so each needs its own."""
    seen = {""}
    for graph in graphs_in(main):
        for node in graph.node:
            if node.name in seen:
                node.name = names.new(node.name or f"{node.op_type}_{''.join(node.output[:1])}")
            seen.add(node.name)


def _opset(proto: ModelProto) -> int:
    return max((opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx")), default=0)


def with_opset(model: Model, least: int) -> Model:
    """A copy whose opset is `least` or later."""
    model = model.copy()
    if _opset(proto := model.proto) >= least:
        return model
    inputs, outputs, defaults = (
        list(field) for field in (proto.graph.input, proto.graph.output, proto.graph.initializer)
    )
    declared = list(proto.graph.value_info)
    for name, array in model.arrays.items():
        if array.size <= _SMALL:
            proto.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            proto.graph.input.append(helper.make_tensor_value_info(name, NUMBERS[array.dtype], array.shape))
    try:
        new = version_converter.convert_version(proto, least)
    except Exception as error:  # Its native code raises several unrelated classes.
        raise UnsupportedError(
            f"the quantised model needs opset {least}, and onnx cannot convert this one from {_opset(proto)}: {error}; "
            "export it with a later opset, or pass it through `ferrule convert MODEL NEW.onnx`"
        ) from None
    known = model.arrays.keys() | {tensor.name for tensor in defaults}
    model.arrays |= {t.name: numpy_helper.to_array(t) for t in new.graph.initializer if t.name not in known}
    # The converter infers shapes too, and they are not always right.
    for field, content in (("input", inputs), ("output", outputs), ("initializer", defaults), ("value_info", declared)):
        refill(getattr(new.graph, field), content)
    new.ir_version = max(new.ir_version, helper.find_min_ir_version_for(new.opset_import, ignore_unknown=True))
    model.proto = new
    return model
