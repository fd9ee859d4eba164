"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.ir import Array, Op, Output, TensorType
from ferrule.ir.types import BOOL, STRING
from ferrule.ops.checks import broadcast_shapes, common_dtype, common_size, require
from ferrule.ops.elementwise import as_values
from ferrule.ops.movement import squeeze, unsqueeze
from ferrule.ops.reduction import accurate


def exact_product(a: Array, b: Array) -> Array:
    """`a @ b` in a type wide enough for the reference."""
    if a.dtype.kind in "iu" and a.size and b.size:
        largest = [max(abs(int(x.min())), abs(int(x.max()))) for x in (a, b)]
        if largest[0] * largest[1] * a.shape[-1] < 2**53:  # Exact in float64, where NumPy is far quicker.
            return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)
    with np.errstate(all="ignore"):
        return accurate(a) @ accurate(b)


@dataclass(frozen=True)
class MatMul(Op):
    """[..., m, k] times [..., k, n], with the leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.rank >= 2 and b.rank >= 2, "both inputs need at least two axes")
        require(a.dtype not in (BOOL, STRING), f"it cannot multiply {a.dtype.name}")
        common_size(a.shape[-1], b.shape[-2], "the left input's columns must match the right one's rows")
        return TensorType(common_dtype(a, b), (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        with np.errstate(all="ignore"):
            return exact_product(a, b).astype(a.dtype)


def matmul(left: Any, right: Any) -> Output:
    """As `numpy.matmul`, vectors included."""
    a, b = as_values(left, right)
    result = MatMul()(unsqueeze(a, 0) if a.rank == 1 else a, unsqueeze(b, 1) if b.rank == 1 else b)
    return squeeze(result, [axis for axis, operand in ((-2, a), (-1, b)) if operand.rank == 1])
