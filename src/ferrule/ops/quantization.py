"""Between real numbers and integers on a scale. The scale and zero point broadcast to the tensor."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Output, TensorType
from ferrule.ir.types import INT32, highest, is_integer, lowest
from ferrule.ops.checks import common_dtype, require, require_broadcasts_to, require_float
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import at_least_float32, cast, clip, round


def _check(x: TensorType, scale: TensorType, zero: TensorType) -> None:
    require_float(scale)
    require(is_integer(zero.dtype), f"the zero point must be an integer, not {zero.dtype.name}")
    require_broadcasts_to(scale.shape, x.shape)
    require_broadcasts_to(zero.shape, x.shape)


@dataclass(frozen=True)
class Quantize(Composite):
    """`round(x / scale) + zero`, with ties to even, saturated to the zero point's type."""

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        _check(x, scale, zero)
        common_dtype(x, scale)
        return TensorType(zero.dtype, x.shape)

    def decompose(self, x: Output, scale: Output, zero: Output) -> Output:
        steps = round(at_least_float32(x / scale))
        return cast(clip(steps + cast(zero, steps.dtype), lowest(zero.dtype), highest(zero.dtype)), zero.dtype)


@dataclass(frozen=True)
class Dequantize(Composite):
    """`(x - zero) * scale`, in the scale's type."""

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        _check(x, scale, zero)
        common_dtype(x, zero)
        return TensorType(scale.dtype, x.shape)

    def decompose(self, x: Output, scale: Output, zero: Output) -> Output:
        wide = at_least_float32(scale)
        return cast(cast(cast(x, INT32) - cast(zero, INT32), wide.dtype) * wide, scale.dtype)


def quantize(x: Output, scale: Output, zero: Output) -> Output:
    return Quantize()(x, scale, zero)


def dequantize(x: Output, scale: Output, zero: Output) -> Output:
    return Dequantize()(x, scale, zero)
