"""Layers in which only the weights are rounded."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import TensorProto

from ferrule.quantization.layers import Layer
from ferrule.quantization.rounding import round_blocks, round_rows
from ferrule.quantization.writer import Writer


def write_blocks(writer: Writer, layer: Layer) -> str:
    settings = writer.settings
    codes, scales, zeros = round_blocks(layer.weights, settings.bits, settings.block_size)
    dtype = ml_dtypes.uint4 if settings.bits == 4 else np.uint8
    arrays = codes.T.astype(dtype), scales.T, zeros.T.astype(dtype)
    parts = map(writer.constant, arrays, ("quantized", "scale", "zero_point"))
    weights = writer.node("DequantizeLinear", *parts, axis=0, block_size=settings.block_size)
    return writer.plus_bias(writer.product(layer, "MatMul", layer.x, weights), layer.bias)


def write_table(writer: Writer, layer: Layer) -> str:
    """Each row has a scale, and only the rows that are looked up are widened."""
    numbers, scales = round_rows(layer.weights, 127)
    rows = writer.product(layer, "Gather", writer.constant(numbers, "quantized"), layer.x)
    steps = writer.node("Gather", writer.constant(scales[:, None], "scale"), layer.x)
    return writer.node("Mul", writer.node("Cast", rows, to=TensorProto.FLOAT), steps)
