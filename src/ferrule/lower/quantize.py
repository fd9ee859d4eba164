"""Lowering rules for quantisation. They use few instructions, since they are the epilogue of int8 GEMMs."""

from __future__ import annotations

from ferrule.ir import Node
from ferrule.ir.types import FLOAT32, INT32, highest, lowest
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering


def lower_scale_and_shift(lowering: Lowering, node: Node) -> Formula:
    shape = node.output().shape
    return apply("multiply_add", FLOAT32, [lowering.broadcast(lowering.formulas[s], shape) for s in node.sources])


def lower_quantize(lowering: Lowering, node: Node) -> Formula | None:
    """The result is stored, so that what follows reads bytes and not the wide numbers that they came from."""
    x, scale, zero = (lowering.formulas[source] for source in node.sources)
    dtype, shape = zero.dtype, x.shape
    if x.dtype != FLOAT32 or dtype.itemsize > 2:
        return None
    if scale.as_number() != 1:
        x = apply("divide", FLOAT32, [x, lowering.broadcast(scale, shape)])
    zero = lowering.broadcast(zero, shape)
    ends = [Formula.filled(shape, end(dtype), FLOAT32) for end in (lowest, highest)]
    ends = [apply("subtract", FLOAT32, [end, zero.cast(FLOAT32)]) for end in ends]
    steps = apply("nearest_between", INT32, [x, *ends])
    return Formula.of(lowering.stored(apply("add", INT32, [steps, zero.cast(INT32)]).cast(dtype)))
