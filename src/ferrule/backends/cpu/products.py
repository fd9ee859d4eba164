"""Which kernel runs a matrix product, a convolution or a pool, in which layout and in blocks of what size."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.kernels import winograd
from ferrule.backends.cpu.kernels.product import Product, Slide
from ferrule.backends.cpu.kernels.tile import Tile, choose_tile
from ferrule.backends.cpu.kernels.window import Window
from ferrule.backends.cpu.scalar import register_type
from ferrule.ir import Array, DType, Node, Shape
from ferrule.ir.sizes import ceil_divide, example, fixed, product
from ferrule.ir.types import FLOAT32
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_formula
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, View, temporary
from ferrule.ops.windows import Windowed

# What a core may keep busy of its second-level cache, in bytes.
CACHE_BYTES = 256 << 10
# With fewer input channels than this, a row of taps is read as one run from a padded copy.
FEW_CHANNELS = 16


def _constant(array: Array) -> View:
    view = constant_formula(array, literal=False).as_view()
    assert view is not None
    return view


def _zeros(count: int, dtype: DType) -> Address:
    return _constant(np.zeros(count, dtype)).address


def _packed(
    lowering: Lowering,
    weights: Formula,
    tile: Tile,
    arrange: Callable[[Formula], Formula],
    arrange_array: Callable[[Array], Array],
    form: Hashable,
) -> View:
    """The weights, arranged as (..., depth, columns), in panels: now if they are constant, else in every run."""
    if (array := lowering.constant_array(weights)) is not None:
        return _constant(lowering.device.weights.panels(array, tile.dtype, tile.width, arrange_array, form))
    matrix = arrange(weights).cast(tile.dtype)
    *batch, depth, columns = matrix.shape
    rank, whole, rest = len(matrix.shape), columns // tile.width, columns % tile.width
    packed = temporary(tile.dtype, (*batch, ceil_divide(columns, tile.width), depth, tile.width))
    target = packed.transposed([*range(rank - 2), rank - 1, rank - 2, rank])
    if whole != 0:
        lowering.write(matrix.split(rank - 1, whole, tile.width), target.narrowed(rank - 1, 0, whole))
    last = target.narrowed(rank - 1, whole, packed.shape[-3] - whole)
    padding = last.narrowed(rank, rest, tile.width - rest)
    lowering.write(Formula.filled(padding.shape, 0, tile.dtype), padding)
    if rest != 0:
        tail = matrix.sliced(rank - 1, whole * tile.width, rest).split(rank - 1, 1, rest)
        lowering.write(tail.broadcast((*last.shape[:-1], rest)), last.narrowed(rank, 0, rest))
    return packed


def _emit_product(
    lowering: Lowering, result: View, left: View, right: View, tile: Tile, slides: Sequence[Slide] = ()
) -> None:
    batch_rank = len(right.shape) - 3
    batch, rows = (max(example(product(part)), 1) for part in (left.shape[:batch_rank], left.shape[batch_rank:-1]))
    panels, depth = (max(example(size), 1) for size in right.shape[-3:-1])
    panel_bytes = depth * tile.width * tile.dtype.itemsize
    row_bytes = max(example(left.shape[-1]), 1) * tile.dtype.itemsize * math.prod(s.stride for s in slides)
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
    checked = any(slide.extent is not None for slide in slides)
    zeros = _zeros(fixed(left.shape[-1]), tile.dtype) if checked else None
    lowering.emit(Product(Store.plain(result), left, tuple(slides), zeros, right, tile, block, chunk, keeps_panels))


def lower_matmul(lowering: Lowering, node: Node) -> Formula:
    a, b = (lowering.formulas[source] for source in node.sources)
    value = node.output()
    shape, dtype = value.shape, register_type(value.dtype)
    if 0 in (a.shape[-1], b.shape[-2]):
        return Formula.filled(shape, 0, value.dtype)
    tile = choose_tile(lowering.device.target, dtype, shape[-1])
    right = _packed(lowering, b, tile, lambda matrix: matrix, lambda matrix: matrix, "matrix")
    right = right.broadcast((*shape[:-2], *right.shape[-3:]))
    left = lowering.view(a.cast(dtype), contiguous=-1).broadcast((*shape[:-1], a.shape[-1]))
    # Leading axes over which the right side does not change are just more rows.
    batch = max((axis + 1 for axis in range(len(shape) - 2) if right.strides[axis] != 0), default=0)
    right = View(right.address, (*shape[:batch], *right.shape[-3:]), (*right.strides[:batch], *right.strides[-3:]))
    result = temporary(dtype, shape)
    _emit_product(lowering, result, left, right, tile)
    return Formula.of(result).cast(value.dtype)


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _channels_first(view: View) -> Formula:
    rank = len(view.shape)
    return Formula.of(view.transposed((0, rank - 1, *range(1, rank - 1))))


def _slides(op: Windowed, source: View, window: Sequence[int]) -> list[Slide]:
    """For a channels-last `source`."""
    axes = zip(
        window, op.strides, op.dilations, op.before, op.after, source.shape[1:], source.strides[1:], strict=False
    )
    return [
        Slide(taps, stride, dilation, before, None if (before, after) == (0, 0) else extent, step)
        for taps, stride, dilation, before, after, extent, step in axes
    ]


def _window_view(lowering: Lowering, node: Node) -> tuple[Formula, View]:
    """A windowed op's input, and a buffer for its result, both with channels last."""
    value, order = node.output(), _channels_last(node.output().rank)
    source = lowering.formulas[node.sources[0]].transposed(order).cast(register_type(value.dtype))
    return source, temporary(source.dtype, tuple(value.shape[axis] for axis in order))


def lower_pool(lowering: Lowering, node: Node) -> Formula:
    op = node.op
    assert isinstance(op, ops.Pool)
    formula, result = _window_view(lowering, node)
    source = lowering.view(formula, contiguous=-1)
    lowering.emit(Window(Store.plain(result), source, tuple(_slides(op, source, op.window)), None, op.combine))
    return _channels_first(result).cast(node.output().dtype)


def lower_conv(lowering: Lowering, node: Node) -> Formula:
    op, weights = node.op, lowering.formulas[node.sources[1]]
    assert isinstance(op, ops.Conv)
    formula, result = _window_view(lowering, node)
    outputs, depth, *window = map(fixed, weights.shape)
    if depth == 0:
        return Formula.filled(node.output().shape, 0, node.output().dtype)
    if depth == 1 and outputs == op.groups > 1:
        source = lowering.view(formula, contiguous=-1)
        taps = lowering.reshaped(weights, (outputs, math.prod(window))).transposed((1, 0))
        array = lowering.constant_array(taps)
        factors = (
            lowering.view(taps.cast(source.dtype), -1) if array is None else _constant(array.astype(source.dtype, "C"))
        )
        lowering.emit(Window(Store.plain(result), source, tuple(_slides(op, source, window)), factors, "add"))
    elif _suits_winograd(lowering, op, weights, result):
        _emit_winograd(lowering, op, formula, weights, result)
    else:
        _emit_dense(lowering, op, formula, weights, result)
    return _channels_first(result).cast(node.output().dtype)


def _emit_dense(lowering: Lowering, op: ops.Conv, formula: Formula, weights: Formula, result: View) -> None:
    outputs, depth, *window = map(fixed, weights.shape)
    groups, rank = op.groups, len(result.shape)
    tile = choose_tile(lowering.device.target, result.dtype, outputs // groups)
    grouped, order = (groups, outputs // groups, depth, *window), (0, *range(3, rank + 1), 2, 1)
    flat = (groups, math.prod(window) * depth, outputs // groups)
    right = _packed(
        lowering,
        weights,
        tile,
        lambda w: lowering.reshaped(lowering.reshaped(w, grouped).transposed(order), flat),
        lambda w: w.reshape(grouped).transpose(order).reshape(flat),
        ("taps", groups),
    )
    if depth < FEW_CHANNELS and groups == 1 and window[-1] > 1 and op.dilations[-1] == 1:
        source = lowering.padded(formula, (0, *op.before, 0), (0, *op.after, 0))
        none = (0,) * len(window)
        slides = _slides(replace(op, before=none, after=none), source, [*window[:-1], 1])
        depth *= window[-1]
    else:
        source = lowering.view(formula, contiguous=-1)
        slides = _slides(op, source, window)
    strides: Shape = (source.strides[0], *(slide.stride * slide.step for slide in slides))
    if all(slide.taps == 1 and slide.extent is None for slide in slides):
        slides = []
    left = View(source.address, (groups, *result.shape[:-1], depth), (depth * (groups > 1), *strides, 1))
    by_group = result.split(rank - 1, groups, outputs // groups).transposed((rank - 1, *range(rank - 1), rank))
    _emit_product(lowering, by_group, left, right, tile, slides)


def _suits_winograd(lowering: Lowering, op: ops.Conv, weights: Formula, result: View) -> bool:
    plain = (weights.shape[2:], op.strides, op.dilations, op.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not plain or result.dtype != FLOAT32 or os.environ.get("FERRULE_WINOGRAD") == "0":
        return False
    array = lowering.constant_array(weights)
    if array is None or min(array.shape[:2]) < 16 or not np.isfinite(array).all():
        return False
    # The transformed weights are four times as large, which a small image cannot pay for.
    return example(product(result.shape[:3])) >= 100 and min(map(example, result.shape[1:3])) >= 6


def _emit_winograd(lowering: Lowering, op: ops.Conv, formula: Formula, weights: Formula, result: View) -> None:
    array, source = lowering.constant_array(weights), lowering.view(formula, contiguous=-1)
    assert array is not None
    outputs, depth = array.shape[:2]
    tile = choose_tile(lowering.device.target, FLOAT32, outputs)
    packed = lowering.device.weights.panels(array, FLOAT32, tile.width, winograd.transform_weights, "winograd")
    rows, columns = (
        Slide(winograd.SIDE, winograd.RESULTS, 1, before, extent, step)
        for before, extent, step in zip(op.before, source.shape[1:], source.strides[1:], strict=False)
    )
    block = min(max(CACHE_BYTES // (winograd.POINTS * depth * 4 * tile.rows), 18 // tile.rows), 5)
    zeros = _zeros(depth, FLOAT32)
    lowering.emit(
        winograd.Winograd(Store.plain(result), source, (rows, columns), zeros, _constant(packed), tile, block)
    )
