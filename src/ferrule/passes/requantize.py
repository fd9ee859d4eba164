"""Folding the scales between two integer tensors into one multiply-add, since it is the epilogue of a fast GEMM."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.ir.types import FLOAT32, is_integer
from ferrule.ops.integer import ScaleAndShift
from ferrule.passes.queries import function_of, is_moderate, stored, used_once
from ferrule.rewrite import Declined, anything, constant, of, rule

# Whole numbers, each with its factor, and a constant to add.
_Sum = tuple[list[tuple[Output, Array]], Array]


def _as_sum(value: Output) -> _Sum | None:
    op, sources = value.op, value.node.sources
    if isinstance(op, ops.Constant):
        return [], op.value.astype(np.float64)
    if isinstance(op, ops.Cast) and is_integer(sources[0].dtype):
        return [(sources[0], np.ones(()))], np.zeros(())
    if isinstance(op, ops.Dequantize) and all(isinstance(source.op, ops.Constant) for source in sources[1:]):
        scale, zero = (stored(source).astype(np.float64) for source in sources[1:])
        return ([(sources[0], scale)], -zero * scale) if sources[0].dtype.itemsize == 1 else None
    if function_of(value) not in ("add", "multiply") or not used_once(value):
        return None
    left, right = (_as_sum(source) for source in sources)
    if left is None or right is None:
        return None
    if function_of(value) == "add":
        return left[0] + right[0], left[1] + right[1]
    (terms, shift), (others, factor) = (left, right) if left[0] else (right, left)
    return None if others else ([(number, old * factor) for number, old in terms], shift * factor)


@rule(of(ops.Quantize, anything("x"), constant("scale"), anything("zero")))
def requantize_in_one_step(x: Output, scale: Output, zero: Output) -> Output | Declined:
    """Between integers and integers, all scales become one factor for each term, as in the QLinear ops."""
    divisor = stored(scale)
    if x.dtype != FLOAT32 or (divisor == 1).all() or not is_moderate(divisor) or not _is_shallow(x):
        return Declined("there is no division to save")
    terms, shift = _as_sum(x) or ([], np.zeros(()))
    if not terms or not all(is_moderate(part / divisor, zero=True) for part in (shift, *(f for _, f in terms))):
        return Declined("it is not a sum of scaled integers")
    total = ops.constant(shift / divisor, FLOAT32)
    for number, factor in terms:
        total = ScaleAndShift()(ops.cast(number, FLOAT32), ops.constant(factor / divisor, FLOAT32), total)
    return ops.quantize(ops.broadcast_to(total, x.shape), ops.constant(1, FLOAT32), zero)


def _is_shallow(value: Output, depth: int = 6) -> bool:
    if function_of(value) not in ("add", "multiply"):
        return True
    return depth > 0 and all(_is_shallow(source, depth - 1) for source in value.node.sources)
