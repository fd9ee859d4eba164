"""Finding the matrix multiplications and convolutions of 8-bit numbers, so that they run as integer GEMMs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.ir.types import FLOAT32, INT8, INT16, INT32, UINT8
from ferrule.ops.integer import IntegerGemm
from ferrule.ops.known import known
from ferrule.rewrite import Declined, Rule, anything, constant, either, of, rule

# Beyond this many terms a sum of products of 9-bit numbers could leave int32, where the float form would not.
MAX_DEPTH = 2**31 // (255 * 255)


def _is_single(value: Output) -> bool:
    return all(size == 1 for size in value.shape)


def _zero_point(x: Output, zero: Output | None) -> Output | Declined:
    if zero is None or zero.dtype == x.dtype:
        return ops.constant(0, x.dtype) if zero is None else zero
    number = known(zero)
    if number is None or number.astype(x.dtype) != number:
        return Declined("the zero point is not of the input's type")
    return ops.constant(number, x.dtype)


def _byte_product(root: Output, x: Output, zero: Output | None, weights: Array) -> Output | Declined:
    op = root.op
    assert isinstance(op, ops.MatMul | ops.Conv)
    if not weights.size or weights.min() < -255 or weights.max() > 255:
        return Declined("the weights are not differences of bytes")
    if isinstance(op, ops.Conv) and op.groups > 1 and weights.shape[1] % 4:
        return Declined("the groups are too narrow for the dot-product instructions")
    if isinstance(own := _zero_point(x, zero), Declined):
        return own
    zero, weights = ops.reshape(own, ()), weights.astype(INT16)
    axes = (-2,) if isinstance(op, ops.MatMul) else tuple(range(1, weights.ndim))
    low, high = weights.min(axes, keepdims=True), weights.max(axes, keepdims=True)
    # Weights with a zero point are moved into the range of a signed byte, and the difference is put back afterwards.
    shifts = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    if not shifts.any() or (high - low).max() > 255 or getattr(op, "groups", 1) > 1:
        return IntegerGemm(op)(x, zero, ops.Constant(weights)())
    if isinstance(op, ops.MatMul):
        totals = _row_totals(x, zero, -1)
    else:
        totals = ops.Pool(op.strides, op.dilations, op.before, op.after, weights.shape[2:], "add")(
            _row_totals(x, zero, 1)
        )
    rest = totals * ops.constant(shifts if isinstance(op, ops.MatMul) else shifts[:, 0], INT32)
    return IntegerGemm(op)(x, zero, ops.Constant(weights - shifts)()) + rest


def _row_totals(x: Output, zero: Output, axis: int) -> Output:
    return ops.reduce_sum(ops.cast(x, INT32) - ops.cast(zero, INT32), axis, keep=True)


def _product_of_variables(x: Output, zero: Output, y: Output, y_zero: Output) -> Output:
    """`(x - zero) @ (y - y_zero)`. The kernel takes `y` as signed bytes, with no zero point."""
    y_zero = ops.cast(ops.reshape(y_zero, ()), INT32)
    if y.dtype == UINT8:
        y, y_zero = ops.cast(y ^ 128, INT8), y_zero - 128
    sums = IntegerGemm(ops.MatMul())(x, zero := ops.reshape(zero, ()), y)
    return sums if (number := known(y_zero)) is not None and not number else sums - _row_totals(x, zero, -1) * y_zero


_BYTES = anything("x").where(lambda value: value.dtype in (INT8, UINT8))
_ZERO = either(of(ops.Cast, anything("zero")), constant("zero")).where(_is_single)
_CENTERED = either(of(ops.Cast, _BYTES) - _ZERO, of(ops.Cast, _BYTES))


@rule(either(*(of(kind, _CENTERED, constant("weights")) for kind in (ops.MatMul, ops.Conv))))
def integer_product(root: Output, x: Output, weights: Output, zero: Output | None = None) -> Output | Declined:
    assert isinstance(weights.op, ops.Constant)
    if root.dtype != INT32 or root.node.sources[0].shape != x.shape:
        return Declined("it is not a plain int32 product")
    return _byte_product(root, x, zero, weights.op.value)


_OTHER_BYTES = anything("y").where(
    lambda value: value.dtype in (INT8, UINT8) and not isinstance(value.op, ops.Constant)
)
_OTHER_ZERO = anything("y_zero").where(_is_single)


@rule(of(ops.MatMul, _CENTERED, either(of(ops.Cast, _OTHER_BYTES) - _OTHER_ZERO, of(ops.Cast, _OTHER_BYTES))))
def integer_product_of_variables(
    root: Output, x: Output, y: Output, zero: Output | None = None, y_zero: Output | None = None
) -> Output | Declined:
    if root.dtype != INT32 or [source.shape for source in root.node.sources] != [x.shape, y.shape]:
        return Declined("it is not a plain int32 product")
    if isinstance(own := _zero_point(x, zero), Declined):
        return own
    return _product_of_variables(x, own, y, ops.constant(0, INT32) if y_zero is None else y_zero)


_ACTIVATIONS = of(ops.Dequantize, _BYTES, anything("scale").where(_is_single), anything("zero").where(_is_single))
_WEIGHTS = of(ops.Dequantize, constant("weights"), constant("weight_scale"), constant("weight_zero"))


def quantized_product(is_faster_in_float: Callable[[Output], bool]) -> Rule:
    @rule(
        either(
            *(of(kind, _ACTIVATIONS, either(_WEIGHTS, of(ops.Transpose, _WEIGHTS))) for kind in (ops.MatMul, ops.Conv))
        )
    )
    def move_scales_after_product(
        root: Output, x: Output, scale: Output, zero: Output, weights: Output, weight_scale: Output, weight_zero: Output
    ) -> Output | Declined:
        if root.dtype != FLOAT32 or weights.dtype not in (INT8, UINT8) or is_faster_in_float(root):
            return Declined("it is better left in floating point")
        numbers, factors, zeros = (np.asarray(known(value)) for value in (weights, weight_scale, weight_zero))
        numbers = numbers.astype(INT16) - zeros.astype(INT16)
        factors = factors.reshape((1,) * (numbers.ndim - factors.ndim) + factors.shape)
        if isinstance(moved := root.node.sources[1].op, ops.Transpose):
            numbers, factors = numbers.transpose(moved.order), factors.transpose(moved.order)
        is_conv = isinstance(root.op, ops.Conv)
        channels = 0 if is_conv else -1
        if factors.size != factors.shape[channels] or numbers.size > MAX_DEPTH * numbers.shape[channels]:
            return Declined("the scale varies along the sum, or the sum is too long")
        sums = _byte_product(root, x, zero, numbers)
        if isinstance(sums, Declined):
            return sums
        per_channel = ops.constant(factors.reshape((-1,) + (1,) * (root.rank - 2) * is_conv))
        return ops.cast(sums, FLOAT32) * (per_channel * ops.reshape(scale, ()))

    return move_scales_after_product
