"""Windows, and the composites that ONNX has ops for. All other composites are written as their decompositions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from ferrule import ops
from ferrule.formats.onnx.export.arithmetic import usual_type
from ferrule.formats.onnx.export.scope import Scope, Written, exports
from ferrule.ir import Output, Shape
from ferrule.ir.sizes import Expression, fixed, product
from ferrule.ir.types import FLOAT16, FLOAT32, FLOAT64, is_float
from ferrule.ops.elementwise import Elementwise
from ferrule.ops.known import known
from ferrule.ops.layers import Gelu, LogSoftmax, Normalize, Softmax
from ferrule.ops.quantization import Dequantize, Quantize
from ferrule.ops.reduction import neutral
from ferrule.ops.sources import Constant
from ferrule.ops.windows import Conv, ConvTranspose, Pool, Windowed

_USUAL_FLOATS = (FLOAT16, FLOAT32)
_QUANTIZED = ("int8", "uint8", "int16", "uint16", "int4", "uint4")


def _is_fixed(*shapes: Shape) -> bool:
    return not any(isinstance(size, Expression) for shape in shapes for size in shape)


def _geometry(op: Windowed) -> dict[str, Any]:
    return {"strides": op.strides, "dilations": op.dilations, "pads": (*op.before, *op.after)}


def _padded(scope: Scope, op: Windowed, x: Output, fill: float) -> str:
    return scope.emit("Pad", x, scope.vector((0, 0, *op.before, 0, 0, *op.after)), scope.constant(fill, x.dtype))


def _taps(op: Windowed, x: Output, window: Shape, fill: Any) -> Iterator[tuple[tuple[int, ...], Output]]:
    """For each position in the window, what it sees at every position of the result."""
    space = op.output_space(x.type, window)  # type: ignore[arg-type]
    padded = ops.pad(x, (0, 0, *op.before), (0, 0, *op.after), fill)
    for tap in np.ndindex(*map(fixed, window)):
        seen = padded
        for axis, count in enumerate(space):
            seen = ops.narrow(seen, axis + 2, tap[axis] * op.dilations[axis], count, op.strides[axis])
        yield tap, seen


@exports(Conv)
def conv(scope: Scope, op: Conv, x: Output, weights: Output) -> Written:
    if (wide := usual_type(x.dtype)) != x.dtype:
        return ops.cast(op(ops.cast(x, wide), ops.cast(weights, wide)), x.dtype)
    if not is_float(x.dtype):  # Conv takes no integers, so each tap is a matrix product.
        shape, products = scope.node.output().shape, []
        for tap, seen in _taps(op, x, weights.shape[2:], 0):
            matrices = ops.reshape(weights[:, :, *tap], (op.groups, shape[1] // op.groups, weights.shape[1]))
            products.append(matrices @ ops.reshape(seen, (shape[0], op.groups, weights.shape[1], product(shape[2:]))))
        return ops.reshape(reduce(ops.add, products), shape)
    window = {"kernel_shape": weights.shape[2:]} if _is_fixed(weights.shape[2:]) else {}
    settings, source = _geometry(op), scope.name(x)
    if not _is_fixed(op.before, op.after):
        settings["pads"], source = None, _padded(scope, op, x, 0)
    result = scope.emit("Conv", source, weights, group=op.groups, **window, **settings)
    scope.convolutions[scope.node.output()] = scope.nodes[-1]
    return result


@exports(ConvTranspose)
def conv_transpose(scope: Scope, op: ConvTranspose, x: Output, weights: Output) -> Written:
    if x.dtype not in _USUAL_FLOATS or not _is_fixed(op.before, op.after):
        return op.decompose(x, weights)
    extra = [max(-fixed(size), 0) for size in op.after]
    if min(map(fixed, op.before)) < 0 or any(size >= stride for size, stride in zip(extra, op.strides, strict=True)):
        return op.decompose(x, weights)
    settings = _geometry(op) | {"pads": (*op.before, *(max(fixed(size), 0) for size in op.after))}
    return scope.emit("ConvTranspose", x, weights, group=op.groups, output_padding=extra, **settings)


@exports(Pool)
def pool(scope: Scope, op: Pool, x: Output) -> Written:
    fill = neutral(op.combine, x.dtype)
    if x.dtype not in _USUAL_FLOATS and x.dtype.itemsize < 4 and (op.combine == "maximum" or is_float(x.dtype)):
        return ops.cast(ops.maximum(op(ops.cast(x, FLOAT32)), fill if op.combine == "maximum" else -math.inf), x.dtype)
    if x.dtype not in _USUAL_FLOATS or x.rank > 5:
        return reduce(Elementwise(op.combine), (seen for _, seen in _taps(op, x, op.window, fill)))
    settings, source = _geometry(op), scope.name(x)
    # Runtimes refuse padding as wide as the window.
    if not _is_fixed(op.before, op.after) or any(a >= b for a, b in zip(settings["pads"], op.window * 2, strict=True)):
        settings["pads"], source = None, _padded(scope, op, x, fill)
    if op.combine == "maximum":
        return scope.emit("MaxPool", source, kernel_shape=op.window, **settings)
    mean = scope.emit("AveragePool", source, kernel_shape=op.window, count_include_pad=1, **settings)
    return scope.emit("Mul", mean, scope.constant(math.prod(op.window), x.dtype))


@exports(Softmax, LogSoftmax)
def softmax(scope: Scope, op: Softmax | LogSoftmax, x: Output) -> Written:
    return scope.emit(op.name, x, axis=op.axis) if x.dtype in (*_USUAL_FLOATS, FLOAT64) else op.decompose(x)


@exports(Gelu)
def gelu(scope: Scope, op: Gelu, x: Output) -> Written:
    form = "tanh" if op.approximate else "none"
    return scope.emit("Gelu", x, approximate=form) if x.dtype in _USUAL_FLOATS else op.decompose(x)


@exports(Normalize)
def normalize(scope: Scope, op: Normalize, x: Output) -> Written:
    first = x.rank - len(op.axes)
    is_trailing = bool(op.axes) and sorted(op.axes) == [*range(first, x.rank)] and _is_fixed(x.shape[first:])
    if not (op.centered and is_trailing and x.dtype in _USUAL_FLOATS and 0 not in x.shape):
        return op.decompose(x)
    ones = scope.constant(np.ones([*map(fixed, x.shape[first:])]), x.dtype)
    return scope.emit("LayerNormalization", x, ones, axis=first, epsilon=float(op.epsilon))


@exports(Quantize, Dequantize)
def quantization(scope: Scope, op: Quantize | Dequantize, x: Output, scale: Output, zero: Output) -> Written:
    """As QuantizeLinear and DequantizeLinear wherever the scale varies along one axis at most."""
    shapes = [(1,) * (x.rank - each.rank) + each.shape for each in (scale, zero)]
    axes = sorted({axis for shape in shapes for axis, size in enumerate(shape) if size != 1})
    is_bias = (
        isinstance(op, Dequantize) and x.dtype == np.int32 and (zeros := known(zero)) is not None and not zeros.any()
    )
    if len(axes) > 1 or scale.dtype != FLOAT32 or not (zero.dtype.name in _QUANTIZED or is_bias):
        return op.decompose(x, scale, zero)
    shape = [x.shape[axis] for axis in axes]
    parts = [ops.broadcast_to(ops.reshape(each, [-1] * len(axes)), shape) for each in (scale, zero)]
    # Runtimes use their integer kernels only where these are stored.
    parts = [part if (array := known(part)) is None or array.dtype == object else Constant(array)() for part in parts]
    return scope.emit(f"{op.name}Linear", x, *parts, axis=axes[0] if axes else None)
