"""ONNX Runtime's ops on quantised tensors."""

from __future__ import annotations

from typing import Any

from ferrule import ops
from ferrule.errors import UnsupportedError
from ferrule.formats.onnx.entries.common.named_activations import standard_op
from ferrule.formats.onnx.entries.common.operands import MICROSOFT, plus, refuse_options
from ferrule.formats.onnx.entries.packing import unpack_bytes
from ferrule.formats.onnx.entries.quantized import (
    UINT8,
    dequantized,
    dynamic_quantize_linear,
    matmul_integer,
    product_scale,
    requantize,
    whole_bytes,
)
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import DType, Output
from ferrule.ir.sizes import ceil_divide, larger, product, same
from ferrule.ir.types import INT64, is_float, is_integer
from ferrule.ops.builders.arguments import require_rank, scalar, shaped
from ferrule.ops.builders.pooling import average_pool
from ferrule.ops.checks import normalize_axis, require
from ferrule.ops.elementwise import relaxed_cast
from ferrule.ops.movement import with_size
from ferrule.ops.quantization import BlockProduct, IntegerBlockProduct


@onnx_op("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Output,
    b: Output,
    a_scale: Output,
    b_scale: Output,
    a_zero: Output | None = None,
    b_zero: Output | None = None,
    bias: Output | None = None,
) -> Output:
    step = product_scale(a_scale, b_scale)
    return plus(relaxed_cast(ops.cast(matmul_integer(a, b, a_zero, b_zero), step.dtype) * step, a_scale.dtype), bias)


@onnx_op("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Output, b: Output, b_scale: Output, b_zero: Output | None = None, bias: Output | None = None
) -> Output:
    a, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@onnx_op("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Output,
    a_scale: Output,
    a_zero: Output,
    b: Output,
    b_scale: Output,
    b_zero: Output,
    bias: Output | None = None,
    scale: Output | None = None,
    zero: Output | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Output:
    require_rank(a, "A", 2)
    require_rank(b, "B", 2)
    sums = matmul_integer(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b, a_zero, b_zero)
    sums, step = plus(sums, bias), product_scale(a_scale * alpha, b_scale)
    if scale is None:
        return ops.cast(sums, step.dtype) * step
    return requantize(sums, step, scale, ops.constant(0, a.dtype) if zero is None else zero)


def _real(x: Output, scale: Output, zero: Output | None) -> Output:
    return dequantized(x, scalar(scale, "a scale"), None if zero is None else scalar(zero, "a zero point"))


def _stored(x: Output, scale: Output, zero: Output | None, dtype: DType) -> Output:
    return ops.quantize(
        x, scalar(scale, "a scale"), ops.constant(0, dtype) if zero is None else scalar(zero, "a zero point")
    )


@onnx_op("QLinearAdd", domain=MICROSOFT)
def quantized_add(
    a: Output,
    a_scale: Output,
    a_zero: Output | None,
    b: Output,
    b_scale: Output,
    b_zero: Output | None,
    scale: Output,
    zero: Output | None = None,
) -> Output:
    """The zero point is added before rounding, as in ONNX Runtime. Ties are common here, and that decides them."""
    a_step, b_step = (scalar(step, "a scale") / scalar(scale, "a scale") for step in (a_scale, b_scale))
    a_offset, b_offset, offset = (
        0 if x is None else ops.cast(scalar(x, "a zero point"), scale.dtype) for x in (a_zero, b_zero, zero)
    )
    rest = ops.cast(b, scale.dtype) * b_step + (offset - (a_step * a_offset + b_step * b_offset))
    return _stored(ops.cast(a, scale.dtype) * a_step + rest, ops.constant(1, scale.dtype), None, a.dtype)


@onnx_op("QLinearMul", domain=MICROSOFT)
def quantized_multiply(
    a: Output,
    a_scale: Output,
    a_zero: Output | None,
    b: Output,
    b_scale: Output,
    b_zero: Output | None,
    scale: Output,
    zero: Output | None = None,
) -> Output:
    return _stored(_real(a, a_scale, a_zero) * _real(b, b_scale, b_zero), scale, zero, a.dtype)


@onnx_op("QLinearSigmoid", domain=MICROSOFT)
def quantized_sigmoid(
    x: Output, x_scale: Output, x_zero: Output | None, scale: Output, zero: Output | None = None
) -> Output:
    return _stored(ops.sigmoid(_real(x, x_scale, x_zero)), scale, zero, x.dtype)


@onnx_op("QLinearLeakyRelu", domain=MICROSOFT)
def quantized_leaky_relu(
    x: Output, x_scale: Output, x_zero: Output | None, scale: Output, zero: Output | None = None, *, alpha: float = 0.01
) -> Output:
    return _stored(standard_op("LeakyRelu", _real(x, x_scale, x_zero), alpha=alpha), scale, zero, x.dtype)


@onnx_op("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax(
    x: Output, x_scale: Output, x_zero: Output | None, scale: Output, zero: Output, *, opset: int, axis: int = -1
) -> Output:
    real, axis = _real(x, x_scale, x_zero), normalize_axis(axis, x.rank)
    if opset < 13:
        real = ops.reshape(real, (*x.shape[:axis], product(x.shape[axis:])))
    return _stored(ops.reshape(ops.softmax(real, axis), x.shape), scale, zero, x.dtype)


@onnx_op("QLinearConcat", domain=MICROSOFT)
def quantized_concat(scale: Output, zero: Output, *triples: Output, axis: int) -> Output:
    require(len(triples) % 3 == 0, "each tensor must be followed by its scale and its zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return ops.concat([_stored(part, scale, zero, zero.dtype) for part in parts], axis)


@onnx_op("QLinearWhere", domain=MICROSOFT)
def quantized_where(
    condition: Output,
    x: Output,
    x_scale: Output,
    x_zero: Output,
    y: Output,
    y_scale: Output,
    y_zero: Output,
    scale: Output,
    zero: Output,
) -> Output:
    return _stored(ops.where(condition, _real(x, x_scale, x_zero), _real(y, y_scale, y_zero)), scale, zero, x.dtype)


@onnx_op("QLinearAveragePool", domain=MICROSOFT)
def quantized_average_pool(
    x: Output,
    x_scale: Output,
    x_zero: Output | None,
    scale: Output,
    zero: Output | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Output:
    channels = -1 if channels_last else 1
    real = ops.move_axis(_real(x, x_scale, x_zero), channels, 1)
    means = average_pool(real, **window)
    return _stored(ops.move_axis(means, 1, channels), scale, zero, x.dtype)


@onnx_op("QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_global_average_pool(
    x: Output, x_scale: Output, x_zero: Output, scale: Output, zero: Output, *, channels_last: int = 0
) -> Output:
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    return _stored(ops.reduce_mean(_real(x, x_scale, x_zero), space, keep=True), scale, zero, x.dtype)


def _require_whole_codes(bits: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"codes of {bits} bits are not supported; quantise to 2, 4 or 8")


@onnx_op("MatMulNBits", domain=MICROSOFT)
def matmul_with_packed_weights(
    x: Output,
    packed: Output,
    scales: Output,
    zeros: Output | None = None,
    groups: Output | None = None,
    bias: Output | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Output:
    """`accuracy_level` 4 lets `x` be rounded to int8. At any other it keeps its own precision."""
    refuse_options(weight_prepacked=weight_prepacked)
    _require_whole_codes(bits)
    require(min(K, N, block_size) > 0, "K, N and block_size must be positive")
    shaped(x, (*x.shape[:-1], K), "A")
    if same(product(packed.shape), 0):  # A projection that is switched off.
        return plus(ops.full((*x.shape[:-1], N), 0, x.dtype), bias)
    blocks = ceil_divide(K, block_size)
    if zeros is None:
        zeros = ops.full((N, blocks), 1 << bits - 1, UINT8)
    elif not is_float(zeros.dtype):
        zeros = ops.narrow(unpack_bytes(ops.reshape(zeros, (N, -1)), bits), 1, 0, blocks)
    if groups is None and zeros.dtype == UINT8 and block_size * bits % 8 == 0:
        packed = ops.reshape(packed, (N, blocks, block_size * bits // 8))
        op = (IntegerBlockProduct if accuracy_level == 4 else BlockProduct)(bits)
        return plus(op(x, packed, *(ops.reshape(value, (N, blocks)) for value in (scales, zeros))), bias)
    codes = ops.reshape(unpack_bytes(packed, bits), (N, blocks, block_size))
    scales, zeros = (ops.reshape(value, (N, blocks, 1)) for value in (scales, zeros))
    if groups is not None:  # Each row of the weights names its block.
        codes = ops.narrow(ops.reshape(codes, (N, -1, 1)), 1, 0, K)
        scales, zeros = (ops.take(value, ops.narrow(groups, 0, 0, K), 1) for value in (scales, zeros))
    weights = dequantized(ops.cast(codes, zeros.dtype), scales, zeros)
    return plus(x @ ops.transpose(ops.narrow(ops.reshape(weights, (N, -1)), 1, 0, K)), bias)


@onnx_op("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Output,
    indices: Output,
    scales: Output,
    zeros: Output | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Output:
    """Only the chosen rows are dequantised. An index out of range gives zeros, as the op defines."""
    axis, blocked = normalize_axis(gather_axis, data.rank), normalize_axis(quantize_axis, data.rank)
    require_rank(scales, "the scales", data.rank)
    require(block_size >= 0, f"the block size {block_size} is negative")
    if data.dtype == UINT8:
        _require_whole_codes(bits)
        data = unpack_bytes(data, bits)
        zeros = ops.full(scales.shape, 1 << bits - 1, UINT8) if zeros is None else unpack_bytes(zeros, bits)
    data = whole_bytes(data) if is_integer(data.dtype) else ops.cast(data, scales.dtype)
    count, block = data.shape[axis], block_size or larger(data.shape[blocked], 1)
    scales = ops.broadcast_to(scales, with_size(data.shape, blocked, ceil_divide(data.shape[blocked], block)))
    indices = ops.cast(indices, INT64)
    indices = ops.where(ops.less(indices, 0), indices + count, indices)
    after = data.rank - axis - 1
    inside = ops.less_equal(0, indices) & ops.less(indices, count)
    rows = ops.where(inside, indices, 0)

    def chosen(parameter: Output) -> Output:
        if blocked == axis:
            return ops.take(parameter, ops.divide(rows, block), axis)
        place = blocked if blocked < axis else blocked - data.rank
        return ops.take(ops.take(parameter, rows, axis), ops.divide(ops.iota(data.shape[blocked]), block), place)

    real = dequantized(
        ops.take(data, rows, axis), chosen(scales), None if zeros is None else chosen(whole_bytes(zeros))
    )
    return ops.where(ops.reshape(inside, (*inside.shape, *[1] * after)), real, 0)
