"""Layers whose input is turned into bytes on a scale that each run finds."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from ferrule.quantization.layers import Layer
from ferrule.quantization.rounding import round_rows
from ferrule.quantization.writer import Writer, attributes_of


class DynamicLayers:
    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self._quantized: dict[str, list[str]] = {}

    def write(self, layer: Layer) -> str:
        writer, spatial_axes = self.writer, layer.weights.ndim - 2
        if layer.x not in self._quantized:
            self._quantized[layer.x] = writer.node_with_outputs("DynamicQuantizeLinear", 3, layer.x)
        x, scale, zero = self._quantized[layer.x]
        rounded = round_rows(layer.weights, writer.largest_weight, writer.settings.per_channel)
        numbers, scales, zeros = writer.weights(*rounded)
        # The zero points are all alike, and ONNX Runtime's ConvInteger takes only one.
        weight_zero = writer.constant(zeros.flat[0], "zero_point")
        if layer.op_type == "Conv":
            window = attributes_of(layer.nodes[0])
            # With a zero point that only the run knows, a convolution that pads for itself needs 16-bit products.
            if any(pads := window.pop("pads", ())):
                sides = np.array([0, 0, *pads[:spatial_axes], 0, 0, *pads[spatial_axes:]], np.int64)
                x = writer.node("Pad", x, writer.constant(sides, "pads"), zero)
            weights = writer.constant(numbers, "quantized")
            sums = writer.product(layer, "ConvInteger", x, weights, zero, weight_zero, **window)
        else:
            sums = writer.product(layer, "MatMulInteger", x, writer.constant(numbers.T, "quantized"), zero, weight_zero)
        steps = writer.node("Mul", scale, writer.constant(scales.reshape(scales.shape + (1,) * spatial_axes), "scale"))
        result = writer.node("Mul", writer.node("Cast", sums, to=TensorProto.FLOAT), steps)
        return writer.plus_bias(result, layer.bias, spatial_axes)
