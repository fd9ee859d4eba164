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


def _byte_product(root: Output, x: Output, zero: Output | None, weights: Array) -> Output | Declined:
    op = root.op
    assert isinstance(op, ops.MatMul | ops.Conv)
    if not weights.size or weights.min() < -255 or weights.max() > 255:
        return Declined("the weights are not differences of bytes")
    if isinstance(op, ops.Conv) and op.groups > 1 and weights.shape[1] % 4:
        return Declined("the groups are too narrow for the dot-product instructions")
    if zero is None:
        zero = ops.constant(0, x.dtype)
    elif zero.dtype != x.dtype:
        number = known(zero)
        if number is None or number.astype(x.dtype) != number:
            return Declined("the zero point is not of the input's type")
        zero = ops.constant(number, x.dtype)
    return IntegerGemm(op)(x, ops.reshape(zero, ()), ops.Constant(weights.astype(INT16))())


_BYTES = anything("x").where(lambda value: value.dtype in (INT8, UINT8))
_ZERO = either(of(ops.Cast, anything("zero")), constant("zero")).where(_is_single)
_CENTERED = either(of(ops.Cast, _BYTES) - _ZERO, of(ops.Cast, _BYTES))


@rule(either(*(of(kind, _CENTERED, constant("weights")) for kind in (ops.MatMul, ops.Conv))))
def integer_product(root: Output, x: Output, weights: Output, zero: Output | None = None) -> Output | Declined:
    assert isinstance(weights.op, ops.Constant)
    if root.dtype != INT32 or root.node.sources[0].shape != x.shape:
        return Declined("it is not a plain int32 product")
    return _byte_product(root, x, zero, weights.op.value)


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
