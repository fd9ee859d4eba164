"""How a matrix product runs: its layout, and the size of its blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ferrule.backends.cpu.kernels.product import Product, Slide
from ferrule.backends.cpu.kernels.tile import Tile, choose_tile
from ferrule.backends.cpu.operands import choose_operands, packed_constant, packed_each_run
from ferrule.ir import Node
from ferrule.ir.sizes import example, fixed, product
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import View, temporary

# What a core may keep busy of its second-level cache, in bytes.
CACHE_BYTES = 256 << 10


def emit_product(
    lowering: Lowering,
    result: View,
    left: View,
    right: View,
    tile: Tile,
    slides: Sequence[Slide] = (),
    padding: int = 0,
) -> None:
    batch_rank = len(right.shape) - 3
    batch, rows = (max(example(product(part)), 1) for part in (left.shape[:batch_rank], left.shape[batch_rank:-1]))
    panels = max(example(right.shape[-3]), 1)
    panel_bytes = max(example(product(right.shape[-2:])), 1) * right.dtype.itemsize
    row_bytes = max(example(left.shape[-1]), 1) * left.dtype.itemsize * math.prod(s.stride for s in slides)
    tiles, enough = math.ceil(rows / tile.rows), math.ceil(8 * lowering.device.threads / batch)

    keeps_panels = panels * panel_bytes > max(CACHE_BYTES, rows * row_bytes // 2)
    chunk = min(max(CACHE_BYTES // 4 // panel_bytes, 1), panels, 256 // tile.width or 1)
    if keeps_panels:
        block = min(math.ceil(tiles / math.ceil(enough / math.ceil(panels / chunk))), 64)
    else:
        block = min(max(CACHE_BYTES // 2 // (row_bytes * tile.rows), 4), 16, math.ceil(tiles / enough))
        if panels * panel_bytes > CACHE_BYTES:
            block = max(block, 4)
    chunk = math.ceil(panels / max(math.ceil(panels / chunk), min(enough // math.ceil(tiles / block), panels)))
    if not isinstance(product(left.shape[batch_rank:-1]), int):
        block = max(block, 8)  # The example may be far shorter than what comes later.
    outside = None
    if any(slide.extent is not None for slide in slides):
        outside = constant_view(np.full(fixed(left.shape[-1]), padding, left.dtype)).address
    lowering.emit(Product(Store.plain(result), left, tuple(slides), outside, right, tile, block, chunk, keeps_panels))


def lower_matmul(lowering: Lowering, node: Node) -> Formula:
    value = node.output()
    shape, right_shape = value.shape, node.sources[-1].shape
    depth = right_shape[-2]
    if 0 in (node.sources[0].shape[-1], depth):
        return Formula.filled(shape, 0, value.dtype)
    rows = product(shape[:-1]) if len(right_shape) == 2 else shape[-2]
    operands = choose_operands(lowering, node, rows, may_group=True, is_padded=False)
    tile = choose_tile(lowering.device.target, operands.arithmetic, shape[-1])
    if operands.weights is None:
        right = packed_each_run(lowering, operands.right, tile)
    else:
        right = packed_constant(lowering, operands.weights, tile, lambda matrix: matrix, "matrix")
    right = right.broadcast((*shape[:-2], *right.shape[-3:]))
    if (spare := -depth % tile.arithmetic.group) != 0:
        none = (0,) * len(operands.left.shape)
        left = lowering.padded(operands.left, none, (*none[1:], spare))
    else:
        left = lowering.view(operands.left, contiguous=-1)
    left = left.broadcast((*shape[:-1], left.shape[-1]))
    # Leading axes over which the right side does not change are just more rows.
    batch = max((axis + 1 for axis in range(len(shape) - 2) if right.strides[axis] != 0), default=0)
    right = View(right.address, (*shape[:batch], *right.shape[-3:]), (*right.strides[:batch], *right.strides[-3:]))
    result = temporary(tile.arithmetic.sums, shape)
    emit_product(lowering, result, left, right, tile)
    return operands.corrected(Formula.of(result), lambda w: w.sum(-2, keepdims=True)).cast(value.dtype)
