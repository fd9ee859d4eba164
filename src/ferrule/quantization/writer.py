"""Building the new list of a graph's nodes."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ferrule.ir import Array
from ferrule.quantization.layers import Layer
from ferrule.quantization.model import Model, Names
from ferrule.quantization.settings import Settings


class Writer:
    def __init__(self, model: Model, names: Names, settings: Settings) -> None:
        self.model, self.names, self.settings = model, names, settings
        self.nodes: list[NodeProto] = []
        # What new values are named after.
        self.stem = ""

    def constant(self, array: Any, role: str) -> str:
        name = self.names.new(f"{self.stem}_{role}")
        self.model.arrays[name] = np.asarray(array, order="C")
        return name

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.node_with_outputs(op_type, 1, *inputs, **attributes)[0]

    def node_with_outputs(self, op_type: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.names.new(f"{self.stem}_{op_type}") for _ in range(count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], **attributes))
        return outputs

    def product(self, layer: Layer, op_type: str, *inputs: str, **attributes: Any) -> str:
        """The node that takes the layer's place, and its name."""
        result = self.node(op_type, *inputs, **attributes)
        self.nodes[-1].name = layer.name
        return result

    def plus_bias(self, x: str, bias: Array | None, spatial_axes: int = 0) -> str:
        return x if bias is None else self.node("Add", x, self.constant(bias.reshape(-1, *[1] * spatial_axes), "bias"))

    @property
    def largest_weight(self) -> int:
        return 63 if self.settings.reduce_range else 127

    def weights(self, numbers: Array, scales: Array) -> tuple[Array, Array, Array]:
        """Symmetric int8 numbers, their scales and their zero points, in the form that the settings ask for."""
        scales = scales if self.settings.per_channel else np.asarray(scales[0])
        if self.settings.weight_type == "int8":
            return numbers, scales, np.zeros(scales.shape, np.int8)
        return numbers.view(np.uint8) ^ np.uint8(128), scales, np.full(scales.shape, 128, np.uint8)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
