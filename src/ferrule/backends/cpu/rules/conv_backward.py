"""Which kernels run the gradients of convolutions and pools. Like those, they work with channels last."""

from __future__ import annotations

import math
from dataclasses import replace

from ferrule.backends.cpu.kernels.conv.backward_weights import BLOCK_TILES, ConvBackwardWeights
from ferrule.backends.cpu.kernels.conv.pool_backward import PoolArgmax, PoolBackward
from ferrule.backends.cpu.rules.matmul import snug_tile
from ferrule.ir import Node, Output, Shape
from ferrule.ir.sizes import ceil_divide, fixed, hint, product
from ferrule.ir.types import register_type
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering
from ferrule.lower.reductions import reduced
from ferrule.lower.steps import Store
from ferrule.lower.views import View, permuted, temporary, without_unit_strides
from ferrule.lower.windows import channels_first, channels_last, window_axes
from ferrule.ops.derivatives import ConvWeightGradient, PoolWinners, Unpool

# A weight gradient with fewer units than this is also cut along the pixels. The threads have no say, so that the
# result does not depend on their number.
ENOUGH_UNITS = 16
LEAST_PIXELS_IN_A_PART = 256


def _pixels(lowering: Lowering, value: Output) -> Formula:
    return lowering.formulas[value].transposed(channels_last(value.rank)).cast(register_type(value.dtype))


def lower_winners(lowering: Lowering, node: Node) -> Formula:
    op, value = node.op, node.output()
    assert isinstance(op, PoolWinners)
    source = lowering.view(_pixels(lowering, node.sources[0]), contiguous=-1)
    result = temporary(value.dtype, permuted(value.shape, channels_last(value.rank)))
    lowering.emit(PoolArgmax(Store.plain(result), source, tuple(window_axes(op, source, op.window))))
    return channels_first(Formula.of(result))


def lower_unpool(lowering: Lowering, node: Node) -> Formula:
    op, value = node.op, node.output()
    assert isinstance(op, Unpool)
    values, *winners = (lowering.view(_pixels(lowering, source), contiguous=-1) for source in node.sources)
    result = temporary(values.dtype, permuted(value.shape, channels_last(value.rank)))
    slides = tuple(window_axes(op, result, op.window))
    lowering.emit(PoolBackward(Store.plain(result), values, winners[0] if winners else None, slides))
    return channels_first(Formula.of(result)).cast(value.dtype)


def lower_weight_gradient(lowering: Lowering, node: Node) -> Formula:
    op, value = node.op, node.output()
    assert isinstance(op, ConvWeightGradient)
    x, gradient = (_pixels(lowering, source) for source in node.sources)
    if 0 in gradient.shape:
        return Formula.filled(value.shape, 0, value.dtype)
    outputs, inputs, *window = map(fixed, value.shape)
    groups, rank = op.groups, value.rank
    if any(size != 0 for size in (*op.before, *op.after)):
        source = lowering.padded(x, (0, *op.before, 0), (0, *op.after, 0))
    else:
        source = lowering.view(x, contiguous=-1)
    steps = source.strides[1:-1]
    taps = tuple(step * gap for step, gap in zip(steps, op.dilations, strict=True))
    moves = (source.strides[0], *(step * stride for step, stride in zip(steps, op.strides, strict=True)))
    shape = (groups, *window, inputs)
    corner = View(source.address, shape, without_unit_strides(shape, (inputs, *taps, 1)))
    gradient = gradient.split(rank - 1, groups, outputs // groups).transposed((rank - 1, *range(rank - 1), rank))
    if inputs == 1 and outputs == groups > 1:
        sums = _depthwise(lowering, corner, moves, gradient)
    else:
        sums = _as_gemm(lowering, corner, moves, gradient)
    weights = sums.transposed((0, rank, rank - 1, *range(1, rank - 1)))
    # Transposed once here, so that an update finds it laid out like the weights.
    return lowering.reshaped(Formula.of(lowering.stored(weights, range(rank + 1))), value.shape).cast(value.dtype)


def _as_gemm(lowering: Lowering, corner: View, moves: Shape, gradient: Formula) -> Formula:
    """The sums as (groups, *window, inputs, outputs)."""
    columns, rank = fixed(gradient.shape[-1]), len(corner.shape)
    tile = snug_tile(lowering, corner.dtype, columns)
    tile = replace(tile, row_step=fixed(moves[-1]))
    blocks = ceil_divide(hint(product(corner.shape[1:])), tile.rows * BLOCK_TILES)
    units = hint(corner.shape[0]) * blocks * ceil_divide(columns, tile.width)
    pixels = hint(product(gradient.shape[1:-1]))
    parts = max(min(math.ceil(ENOUGH_UNITS / units), pixels // LEAST_PIXELS_IN_A_PART), 1)
    # With inputs ahead of taps, the weights' own layout is one plain transpose away.
    result = temporary(corner.dtype, (parts, *corner.shape, columns), (0, 1, rank, *range(2, rank), rank + 1))
    lowering.emit(ConvBackwardWeights(Store.plain(result), corner, moves, gradient, tile))
    sums = Formula.of(result) if parts == 1 else reduced(lowering, Formula.of(result), (0,), "add")
    return lowering.reshaped(sums, result.shape[1:])


def _depthwise(lowering: Lowering, corner: View, moves: Shape, gradient: Formula) -> Formula:
    """A group of one channel would fill one lane of a tile, so the groups go in the lanes of a reduction."""
    window, pixels = corner.shape[1:-1], gradient.shape[1:-1]
    shape = (*window, *pixels, corner.shape[0])
    seen = View(corner.address, shape, without_unit_strides(shape, (*corner.strides[1:-1], *moves, 1)))
    gradient = lowering.reshaped(gradient.transposed((*range(1, len(pixels) + 2), 0)), shape[len(window) :])
    terms = apply("multiply", corner.dtype, [lowering.broadcast(gradient, shape), Formula.of(seen)])
    sums = reduced(lowering, terms, tuple(range(len(window), len(shape) - 1)), "add")
    return lowering.reshaped(sums.transposed((len(shape) - 1, *range(len(shape) - 1))), (*corner.shape, 1))
