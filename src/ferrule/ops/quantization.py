"""Between real numbers and integers on a scale. The scale and zero point broadcast to the tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.ir import Output, TensorType
from ferrule.ir.types import INT32, highest, is_integer, lowest
from ferrule.ops.checks import common_dtype, require, require_broadcasts_to, require_float
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import at_least_float32, cast, greater, minimum, round, shift_right, where
from ferrule.ops.movement import narrow, reshape, transpose


def _check(x: TensorType, scale: TensorType, zero: TensorType) -> None:
    require_float(scale)
    require(is_integer(zero.dtype), f"the zero point must be an integer, not {zero.dtype.name}")
    require_broadcasts_to(scale.shape, x.shape)
    require_broadcasts_to(zero.shape, x.shape)


@dataclass(frozen=True)
class Quantize(Composite):
    """`round(x / scale) + zero`, with ties to even, saturated to the zero point's type. NaN gives the lowest."""

    def infer(self, x: TensorType, scale: TensorType, zero: TensorType) -> TensorType:
        _check(x, scale, zero)
        common_dtype(x, scale)
        return TensorType(zero.dtype, x.shape)

    def decompose(self, x: Output, scale: Output, zero: Output) -> Output:
        steps = round(at_least_float32(x / scale))
        steps, low, high = steps + cast(zero, steps.dtype), lowest(zero.dtype), highest(zero.dtype)
        return cast(where(greater(steps, low), minimum(steps, high), low), zero.dtype)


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


@dataclass(frozen=True)
class BlockProduct(Composite):
    """`x` [..., depth] times weights [columns, blocks, block] that are codes of `bits` bits, packed from the low bit.

    Each block has a scale and a zero point [columns, blocks]. Weights beyond the depth of `x` are left out.
    """

    bits: int

    def infer(self, x: TensorType, packed: TensorType, scales: TensorType, zeros: TensorType) -> TensorType:
        require(
            self.bits in (2, 4, 8) and packed.dtype == zeros.dtype == np.uint8, "codes of 2, 4 or 8 bits fill bytes"
        )
        require(x.rank > 0 and packed.rank == 3, "the weights must be [columns, blocks, bytes]")
        require(scales.shape == zeros.shape == packed.shape[:2], "each block needs one scale and one zero point")
        require_float(x)
        return TensorType(common_dtype(x, scales), (*x.shape[:-1], packed.shape[0]))

    def decompose(self, x: Output, packed: Output, scales: Output, zeros: Output) -> Output:
        columns, blocks, size = packed.shape
        codes = shift_right(packed[..., None], np.arange(0, 8, self.bits)) & (1 << self.bits) - 1
        weights = dequantize(codes, scales[..., None, None], zeros[..., None, None])
        weights = reshape(weights, (columns, blocks * size * (8 // self.bits)))
        return x @ transpose(narrow(weights, 1, 0, x.shape[-1]))


@dataclass(frozen=True)
class IntegerBlockProduct(BlockProduct):
    """A `BlockProduct` whose model allows a device to round each block of `x` to 8-bit integers with a scale."""


def quantize(x: Output, scale: Output, zero: Output) -> Output:
    """`round(x / scale) + zero`, with ties to even, saturated to the type of `zero`."""
    return Quantize()(x, scale, zero)


def dequantize(x: Output, scale: Output, zero: Output) -> Output:
    """`(x - zero) * scale`, in the scale's type."""
    return Dequantize()(x, scale, zero)
