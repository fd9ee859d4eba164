"""Quantising, dequantising, and products of quantised tensors."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from ferrule import ops
from ferrule.formats.onnx.element_types import dtype_of
from ferrule.formats.onnx.entries.common.operands import MICROSOFT
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import DType, Output
from ferrule.ir.sizes import ceil_divide, product, same
from ferrule.ir.types import BFLOAT16, FLOAT32, INT32, is_integer
from ferrule.ops.builders.arguments import scalar, shaped
from ferrule.ops.builders.convolution import conv
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import at_least_float32
from ferrule.ops.movement import along_axis, with_size

UINT8 = np.dtype(np.uint8)


def spread(parameter: Output, x: Output, axis: int, block_size: int = 0) -> Output:
    """A scale or zero point for the tensor, for each entry of `axis` or for each block of it, ready to broadcast."""
    require(block_size >= 0, f"the block size {block_size} is negative")
    if same(product(parameter.shape), 1):
        return ops.reshape(parameter, ())
    axis = normalize_axis(axis, x.rank)
    if not block_size:
        shaped(parameter, (x.shape[axis],), f"a scale or zero point along axis {axis}")
        return along_axis(parameter, axis, x.rank)
    blocks = ceil_divide(x.shape[axis], block_size)
    shaped(parameter, with_size(x.shape, axis, blocks), f"a scale or zero point for blocks of {block_size}")
    return ops.take(parameter, ops.divide(ops.iota(x.shape[axis]), block_size), axis)


def _arithmetic_type(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" or dtype == BFLOAT16 else FLOAT32


def whole_bytes(x: Output) -> Output:
    """Integers of under 8 bits as bytes, which compiled code can read."""
    if x.dtype.kind == "V" and is_integer(x.dtype):
        return ops.cast(x, UINT8 if x.dtype.name.startswith("u") else np.int8)
    return x


def dequantized(x: Output, scale: Output, zero: Output | None) -> Output:
    """The scale and zero point broadcast to `x`."""
    if is_integer(x.dtype):
        x = whole_bytes(x)
        return ops.dequantize(x, scale, ops.constant(0, x.dtype) if zero is None else whole_bytes(zero))
    wide = at_least_float32(scale)
    real = ops.cast(x, wide.dtype)
    return ops.cast((real if zero is None else real - ops.cast(zero, wide.dtype)) * wide, scale.dtype)


@onnx_op("QuantizeLinear", since=10)
@onnx_op("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Output,
    scale: Output,
    zero: Output | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Output:
    dtype = dtype_of(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype
    require(zero is None or zero.dtype == dtype, f"the zero point must have the output's type, {dtype.name}")
    working = _arithmetic_type(dtype_of(precision) if precision else scale.dtype)
    x, scale = ops.cast(x, working), spread(ops.cast(scale, working), x, axis, block_size)
    zero = None if zero is None else spread(zero, x, axis, block_size)
    if is_integer(dtype):
        return ops.quantize(x, scale, ops.constant(0, dtype) if zero is None else zero)
    steps = at_least_float32(x / scale)
    if zero is not None:
        steps = steps - (0 - ops.cast(zero, steps.dtype))  # Adding a zero would lose the sign of -0.
    largest = float(ml_dtypes.finfo(dtype).max)
    return ops.cast(ops.clip(steps, -largest, largest) if saturate else steps, dtype)


@onnx_op("DequantizeLinear", since=10)
@onnx_op("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Output, scale: Output, zero: Output | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Output:
    dtype = dtype_of(output_dtype) if output_dtype else _arithmetic_type(scale.dtype)
    scale = spread(scale if scale.dtype == dtype else at_least_float32(scale), x, axis, block_size)
    zero = None if zero is None else spread(whole_bytes(zero), x, axis, block_size)
    return ops.cast(dequantized(x, scale, zero), dtype)


@onnx_op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Output) -> tuple[Output, Output, Output]:
    # One reduction finds both ends, so that the input is read from memory once.
    rows = ops.reshape(x, (product(x.shape[:-1]), 1, product(x.shape[-1:])))
    ends = ops.maximum(ops.reduce_max(rows * ops.constant([[-1], [1]], x.dtype), (0, 2)), 0)
    low, high = -ends[0], ends[1]
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.cast(ops.round(ops.clip(-low / scale, 0, 255)), UINT8)
    return ops.quantize(x, scale, zero), scale, zero


def per_line(parameter: Output, axis: int) -> Output:
    """Shape a matrix's scale or zero point to broadcast: a vector has an entry for each row (-2) or column (-1)."""
    if all(size == 1 for size in parameter.shape):
        return ops.reshape(parameter, ())
    return parameter[:, None] if parameter.rank == 1 and axis == -2 else parameter


def _centered(x: Output, zero: Output | None) -> Output:
    require(is_integer(x.dtype), f"a quantised operand must hold integers, but is {x.type}")
    return ops.cast(x, INT32) - ops.cast(ops.constant(0, x.dtype) if zero is None else zero, INT32)


@onnx_op("MatMulInteger", since=10)
def matmul_integer(a: Output, b: Output, a_zero: Output | None = None, b_zero: Output | None = None) -> Output:
    """Back ends know this form, and multiply the bytes themselves."""
    left = _centered(a, None if a_zero is None else per_line(a_zero, -2))
    return ops.matmul(left, _centered(b, None if b_zero is None else per_line(b_zero, -1)))


def product_scale(a_scale: Output, b_scale: Output) -> Output:
    return at_least_float32(per_line(a_scale, -2)) * at_least_float32(per_line(b_scale, -1))


def requantize(sums: Output, step: Output, scale: Output, zero: Output) -> Output:
    """Integer `sums` that count in units of `step`, on another scale. One factor, so ties fall as in ONNX Runtime."""
    factor = step / ops.cast(scalar(scale, "a scale"), step.dtype)
    return ops.quantize(ops.cast(sums, step.dtype) * factor, ops.constant(1, step.dtype), scalar(zero, "a zero point"))


@onnx_op("QLinearMatMul", since=10)
def quantized_matmul(
    a: Output, a_scale: Output, a_zero: Output, b: Output, b_scale: Output, b_zero: Output, scale: Output, zero: Output
) -> Output:
    return requantize(matmul_integer(a, b, a_zero, b_zero), product_scale(a_scale, b_scale), scale, zero)


@onnx_op("ConvInteger", since=10)
def conv_integer(
    x: Output,
    weights: Output,
    x_zero: Output | None = None,
    weight_zero: Output | None = None,
    **window: Any,
) -> Output:
    x = _centered(x, None if x_zero is None else scalar(x_zero, "a zero point"))
    weights = _centered(weights, None if weight_zero is None else spread(weight_zero, weights, 0))
    return conv(x, weights, **window)


@onnx_op("QLinearConv", since=10)
@onnx_op("QLinearConv", domain=MICROSOFT)
def quantized_conv(
    x: Output,
    x_scale: Output,
    x_zero: Output,
    weights: Output,
    weight_scale: Output,
    weight_zero: Output,
    scale: Output,
    zero: Output,
    bias: Output | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Output:
    x = ops.move_axis(x, -1, 1) if channels_last else x
    sums = conv_integer(x, weights, x_zero, weight_zero, **window)
    if bias is not None:
        shaped(bias, (sums.shape[1],), "the bias")
        sums = sums + along_axis(bias, 1, sums.rank)
    result = requantize(sums, scalar(x_scale, "a scale") * spread(weight_scale, sums, 1), scale, zero)
    return ops.move_axis(result, 1, -1) if channels_last else result
