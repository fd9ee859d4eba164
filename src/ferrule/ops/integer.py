"""Ops that the compiler makes of quantised graphs. No file stores them."""

from __future__ import annotations

from dataclasses import dataclass

from ferrule.ir import Op, Output, TensorType
from ferrule.ir.types import FLOAT32, INT32
from ferrule.ops.checks import broadcast_shapes
from ferrule.ops.composite import Composite
from ferrule.ops.elementwise import cast
from ferrule.ops.products import MatMul
from ferrule.ops.windows import Conv


@dataclass(frozen=True)
class IntegerGemm(Composite):
    """`product(x - zero, weights)` in int32: bytes, one zero point of their type, and constant int16 weights.

    The weights of a `MatMul` may also be any tensor of int8.
    """

    product: MatMul | Conv

    def infer(self, x: TensorType, zero: TensorType, weights: TensorType) -> TensorType:
        return self.product.infer(TensorType(INT32, x.shape), TensorType(INT32, weights.shape))

    def decompose(self, x: Output, zero: Output, weights: Output) -> Output:
        return self.product(cast(x, INT32) - cast(zero, INT32), cast(weights, INT32))


@dataclass(frozen=True)
class ScaleAndShift(Composite):
    """`x * factor + shift`, which may be rounded once."""

    def infer(self, *types: TensorType) -> TensorType:
        return TensorType(FLOAT32, broadcast_shapes(*(type.shape for type in types)))

    def decompose(self, x: Output, factor: Output, shift: Output) -> Output:
        return x * factor + shift


def underlying_op(op: Op) -> Op:
    """The `MatMul` or `Conv` that an `IntegerGemm` computes. Any other op is returned as it is."""
    return op.product if isinstance(op, IntegerGemm) else op
