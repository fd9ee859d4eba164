"""Layers whose input is turned into bytes on a scale from calibration, in the QDQ format."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, NodeProto

from ferrule.ir import Array
from ferrule.quantization.calibration import Range
from ferrule.quantization.layers import Layer, joins, stored_shortcuts
from ferrule.quantization.model import is_op, readers_in, refill
from ferrule.quantization.rounding import round_rows, scale_and_zero
from ferrule.quantization.writer import Writer, attributes_of

# A bias counts in steps of its sums, and must leave them room in an int32.
_LARGEST_BIAS = 2**30


class StaticLayers:
    """Only what a product reads is rounded, and the shortcuts between convolutions, whose cost is their memory."""

    def __init__(
        self, writer: Writer, graph: GraphProto, layers: list[Layer], ranges: Mapping[str, Range], in_bytes: bool
    ) -> None:
        self.writer, self.ranges = writer, ranges
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers = readers_in(graph)
        self._dequantized: dict[str, tuple[str, Array]] = {}
        self._joins = {node.name for node in joins(graph, layers)} if in_bytes else set()
        shortcuts = {*stored_shortcuts(graph, layers), *(layer.x for layer in layers if layer.op_type == "Conv")}
        self._shortcuts = {name for name in shortcuts if name in ranges and ranges[name].factors is None}
        self._products = {layer.name for layer in layers}

    def rewire(self, node: NodeProto) -> None:
        """Let a residual connection read bytes, where they are stored anyway."""
        if node.name in self._joins:
            refill(node.input, [self._input(x)[0] if x in self._shortcuts else x for x in node.input])

    def write(self, layer: Layer, shift: Array | None) -> str:
        writer, found = self.writer, self.ranges[layer.x]
        x, step = self._input(layer.x)
        weights, means, bias = layer.weights, found.means, layer.bias
        if shift is not None:
            bias = shift if bias is None else bias + shift
        if found.factors is not None:
            weights, means = weights / found.factors, None if means is None else means * found.factors.ravel()
        least = 0 if bias is None else np.abs(bias) / step / _LARGEST_BIAS
        numbers, scales = round_rows(weights, writer.largest_weight, writer.settings.per_channel, least)
        if means is not None and (layer.bias is not None or layer.op_type != "MatMul"):
            bias = _mean_error(layer, weights, numbers, scales, means) + (0 if bias is None else bias)
        numbers, scales, zeros = writer.weights(numbers, scales)
        if layer.op_type == "MatMul":
            product = writer.product(layer, "MatMul", x, self._dequantize(numbers.T, scales, zeros, 1))
            return writer.plus_bias(product, None if bias is None else bias.astype(np.float32))
        inputs = [x, self._dequantize(numbers, scales, zeros, 0)]
        if bias is not None:
            steps = np.asarray(scales * step)
            whole = np.rint(bias / steps).astype(np.int32)
            inputs.append(self._dequantize(whole, steps, np.zeros(steps.shape, np.int32), 0))
        attributes = attributes_of(layer.nodes[0]) if layer.op_type == "Conv" else {"transB": 1}
        return writer.product(layer, layer.op_type, *inputs, **attributes)

    def _dequantize(self, numbers: Array, scales: Array, zeros: Array, axis: int) -> str:
        parts = map(self.writer.constant, (numbers, scales, zeros), ("quantized", "scale", "zero_point"))
        return self.writer.node("DequantizeLinear", *parts, axis=axis)

    def _input(self, name: str) -> tuple[str, Array]:
        """The tensor after its trip through bytes, and their scale."""
        if name in self._dequantized:
            return self._dequantized[name]
        writer, found = self.writer, self.ranges[name]
        step, zero = scale_and_zero(found.low, found.high, writer.settings.activation_type, writer.settings.symmetric)
        scale = [writer.constant(step, "input_scale"), writer.constant(zero, "input_zero_point")]
        x, pool = name, None
        # Rounding keeps the order, so a maximum may as well be taken of the bytes.
        maker = self._makers.get(x)
        is_pooled = maker is not None and is_op(maker, "MaxPool") and len(maker.output) == 1
        if maker is not None and is_pooled and found.factors is None and self._is_only_rounded(x):
            x, pool = maker.input[0], maker
        # Saturating at the zero point is a ReLU.
        is_unshared = self._is_only_rounded(x) if pool is None else len(self._readers[x]) == 1
        if is_unshared and is_op(self._makers.get(x), "Relu") and zero == np.iinfo(zero.dtype).min:
            x = self._makers[x].input[0]
        if found.factors is not None:
            x = writer.node("Mul", x, writer.constant(found.factors, "factors"))
        x = writer.node("QuantizeLinear", x, *scale)
        if pool is not None:
            x = writer.node("MaxPool", x, **attributes_of(pool))
        self._dequantized[name] = writer.node("DequantizeLinear", x, *scale), step
        return self._dequantized[name]

    def _is_only_rounded(self, name: str) -> bool:
        def reads_bytes(node: NodeProto) -> bool:
            return node.name in self._products or (node.name in self._joins and name in self._shortcuts)

        return all(node is not None and reads_bytes(node) for node in self._readers[name])


def _mean_error(layer: Layer, weights: Array, numbers: Array, scales: Array, means: Array) -> Array:
    """What rounding the weights takes from each output on average, which the bias can give back."""
    window = tuple(range(2, weights.ndim))
    lost = weights.sum(window) - numbers.sum(window, np.float32) * scales[:, None]
    by_group = lost.reshape(layer.groups, -1, lost.shape[1]) * means.reshape(layer.groups, 1, -1)
    return by_group.sum(-1).ravel()
