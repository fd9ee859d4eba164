"""Inverses of matrices, by Gauss-Jordan elimination with partial pivoting."""

from __future__ import annotations

import math

from ferrule import ops
from ferrule.formats.onnx.entries.common.operands import MICROSOFT
from ferrule.formats.onnx.registry import onnx_op
from ferrule.ir import Graph, Node, Output, Parameter, TensorType
from ferrule.ir.sizes import product
from ferrule.ir.types import BOOL, INT64, renew_symbols
from ferrule.ops.builders.arguments import require_rank, shaped, widen
from ferrule.ops.checks import require_float
from ferrule.ops.elementwise import as_value, relaxed_cast
from ferrule.ops.opaque import Loop


def _eliminate(x: Output, column: Output) -> Output:
    """Make one column of each matrix in [batch, rows, 2 * rows] that of the identity."""
    rows = ops.iota(x.shape[1])
    is_pivot = ops.equal(rows, column)
    sizes = ops.where(ops.less(rows, column), -1, abs(ops.take(x, column, 2)))
    best = ops.arg_max(sizes, 1, keep=True)
    order = ops.where(is_pivot, best, ops.where(ops.equal(rows, best), column, rows))
    x = ops.gather(x, [ops.iota(x.shape[0])[:, None], order])
    pivot = ops.take(x, column, 1)[:, None]
    pivot = pivot / ops.take(pivot, column, 2)[..., None]
    return ops.where(is_pivot[:, None], pivot, x - ops.take(x, column, 2)[..., None] * pivot)


@onnx_op("Inverse", domain=MICROSOFT)
def inverse(x: Output) -> Output:
    require_rank(x, "the input", 2, math.inf)
    require_float(TensorType(x.dtype, x.shape))
    x = shaped(x, (*x.shape[:-1], size := x.shape[-2]), "to be square, the input")
    matrices = ops.reshape(widen(x), (product(x.shape[:-2]), size, size))
    identity = ops.cast(ops.equal(ops.iota(size)[:, None], ops.iota(size)), matrices.dtype)
    both = ops.concat([matrices, ops.broadcast_to(identity, matrices.shape)], 2)
    trip, going = Parameter("trip", TensorType(INT64, ()))(), Parameter("condition", TensorType(BOOL, ()))()
    carried = Parameter("matrices", renew_symbols(both.type))()
    region = Graph([trip, going, carried], {"0": going, "1": _eliminate(carried, trip)}, "eliminate")
    (result,) = Node(Loop((carried.type,), (region,), 1), [as_value(size, INT64), ops.constant(True), both]).outputs
    return relaxed_cast(ops.reshape(ops.narrow(result, 2, size, size), x.shape), x.dtype)
