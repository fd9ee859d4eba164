"""Finding products with weights that are dequantised block by block, so that the weights stay narrow."""

from __future__ import annotations

import numpy as np

from ferrule import ops
from ferrule.ir import Array, Output
from ferrule.ir.types import FLOAT32, INT8, UINT8
from ferrule.ops.indexing import Gather
from ferrule.ops.quantization import BlockProduct
from ferrule.passes.queries import compact, stored
from ferrule.rewrite import Declined, anything, constant, of, rule


def _by_blocks(value: Output) -> tuple[Array, int] | None:
    """A constant [blocks, columns] and the size of a block, if `value` repeats each of its rows so many times."""
    if not isinstance(value.op, Gather) or value.op.axis != 0 or len(value.node.sources) != 2:
        return None
    table, rows = map(compact, value.node.sources)
    if table is None or rows is None or table.ndim != 2 or rows.ndim != 1:
        return None
    size = int(np.count_nonzero(rows == 0))
    if not size or not np.array_equal(rows, np.arange(len(rows)) // size) or rows[-1] >= len(table):
        return None
    return table[: rows[-1] + 1], size


@rule(of(ops.MatMul, anything("x"), of(ops.Dequantize, constant("weights"), anything("scale"), anything("zero"))))
def keep_block_weights_narrow(
    root: Output, x: Output, weights: Output, scale: Output, zero: Output
) -> Output | Declined:
    if root.dtype != FLOAT32 or weights.rank != 2 or weights.dtype not in (INT8, UINT8) or scale.shape != weights.shape:
        return Declined("it is not a float32 product with a matrix of bytes")
    if (found := _by_blocks(scale)) is None:
        return Declined("the scale is not one for each block of the depth")
    scales, size = found
    zeros, zero_size = _by_blocks(zero) or (compact(zero) if zero.rank == 0 else None, size)
    if zeros is None or zero_size != size or size % 8:
        return Declined("the zero points have other blocks, or a block does not fill whole words")
    codes, zeros = stored(weights), np.broadcast_to(zeros, scales.shape)
    # Codes are unsigned, and as many bits wide as their spread needs.
    low, high = int(min(codes.min(), zeros.min())), int(max(codes.max(), zeros.max()))
    codes, zeros = (array.T.astype(UINT8, "C") - np.uint8(low % 256) for array in (codes, zeros))
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % size))).reshape(len(codes), -1, size)
    bits = 4 if high - low < 16 else 8
    packed = codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes
    return BlockProduct(bits)(x, *(ops.Constant(np.ascontiguousarray(a))() for a in (packed, scales.T, zeros)))
