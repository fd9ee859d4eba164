"""Looking through an ONNX model's nodes, as Optimum does to choose which to quantise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.copying import copy_model
from ferrule.formats.onnx.tensors import Supplied


class OnnxModel:
    def __init__(self, model: ModelProto) -> None:
        self.model = model

    def graph(self) -> GraphProto:
        return self.model.graph

    def graphs(self) -> list[GraphProto]:
        graphs = [self.model.graph]
        for graph in graphs:
            for attribute in (attribute for node in graph.node for attribute in node.attribute):
                graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
        return graphs

    def nodes(self) -> list[NodeProto]:
        return [node for graph in self.graphs() for node in graph.node]

    def get_nodes_by_op_type(self, op_type: str) -> list[NodeProto]:
        return [node for node in self.nodes() if node.op_type == op_type]

    def get_initializer(self, name: str) -> TensorProto | None:
        return next((tensor for graph in self.graphs() for tensor in graph.initializer if tensor.name == name), None)

    def output_name_to_node(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes() for name in node.output if name}

    def input_name_to_nodes(self) -> dict[str, list[NodeProto]]:
        readers: dict[str, list[NodeProto]] = {}
        for node in self.nodes():
            for name in filter(None, node.input):
                readers.setdefault(name, []).append(node)
        return readers

    def get_children(
        self, node: NodeProto, input_name_to_nodes: Mapping[str, list[NodeProto]] | None = None
    ) -> list[NodeProto]:
        readers = input_name_to_nodes or self.input_name_to_nodes()
        return [child for name in node.output for child in readers.get(name, ())]

    def get_parents(
        self, node: NodeProto, output_name_to_node: Mapping[str, NodeProto] | None = None
    ) -> list[NodeProto]:
        makers = output_name_to_node or self.output_name_to_node()
        return [makers[name] for name in node.input if name in makers]

    def match_parent_path(
        self,
        node: NodeProto,
        parent_op_types: Sequence[str],
        parent_input_index: Sequence[int | None] | None = None,
        output_name_to_node: Mapping[str, NodeProto] | None = None,
    ) -> list[NodeProto] | None:
        """The ancestors of these ops, each reached through the given input, or through the first that fits."""
        makers, path = output_name_to_node or self.output_name_to_node(), []
        for op_type, index in zip(parent_op_types, parent_input_index or [None] * len(parent_op_types), strict=True):
            names = node.input if index is None else node.input[index : index + 1]
            if not (parents := [makers[name] for name in names if name in makers and makers[name].op_type == op_type]):
                return None
            path.append(node := parents[0])
        return path

    def save_model_to_file(
        self, output_path: str, use_external_data_format: bool = False, *settings: Any, **options: Any
    ) -> None:
        (path := Path(output_path)).parent.mkdir(parents=True, exist_ok=True)
        copy_model(self.model.SerializeToString(), path, Supplied(), f"{path.name}.data" * use_external_data_format)

    def convert_float_to_float16(self, *settings: Any, **options: Any) -> NoReturn:
        raise UnsupportedError(
            "ferrule does not rewrite models to float16; compile with precision='half', or convert the model in a "
            "process that has not called ort.install()"
        )
