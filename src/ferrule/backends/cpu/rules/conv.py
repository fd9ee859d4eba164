"""Which kernel runs a convolution or a pool. All of them work with channels last."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.kernels.conv.depthwise import DepthwiseWindow
from ferrule.backends.cpu.packing import pad_axis
from ferrule.backends.cpu.rules.matmul import emit_gemm, gemm_tile, snug_tile
from ferrule.backends.cpu.rules.operands import (
    LEAST_FOR_HALF,
    Operands,
    choose_operands,
    packed_constant,
    packed_each_run,
)
from ferrule.backends.cpu.rules.planar import planar_window
from ferrule.backends.cpu.rules.winograd import emit_winograd, suits_winograd
from ferrule.ir import Array, Node, Shape
from ferrule.ir.sizes import fixed, product
from ferrule.ir.types import FLOAT32, register_type
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import View, dense_view, permuted, temporary
from ferrule.lower.windows import channels_first, channels_last, window_axes
from ferrule.ops.integer import underlying_op
from ferrule.ops.windows import Windowed

# With fewer input channels than this, a row of taps is read as one run from a padded copy.
FEW_CHANNELS = 16
# So few filters for each input channel would leave most lanes of a GEMM empty. The channels are repeated instead.
FEW_FILTERS = 4
# One more pass over an image costs as much as this many taps of a pool.
TAPS_IN_A_PASS = 20


def _repeated_channels(lowering: Lowering, pixels: Formula, count: int) -> Formula:
    if count == 1:
        return pixels
    shape = pixels.shape
    single = Formula.of(lowering.view(pixels)).split(len(shape) - 1, shape[-1], 1)
    copies = lowering.stored(single.broadcast((*shape, count)), range(len(shape) + 1))
    return Formula.of(dense_view(copies.address.buffer, (*shape[:-1], shape[-1] * count)))


def _emit_window(
    lowering: Lowering, op: Windowed, pixels: Formula, shape: Shape, window: Shape, weights: View | None, combine: str
) -> Formula:
    """The pixels and the result have channels last."""
    source, result = lowering.view(pixels, contiguous=-1), temporary(pixels.dtype, shape)
    slides = tuple(window_axes(op, source, tuple(map(fixed, window))))
    lowering.emit(DepthwiseWindow(Store.plain(result), source, slides, weights, combine))
    return Formula.of(result)


def _pixels(lowering: Lowering, node: Node) -> tuple[Formula, Shape]:
    """The input and the result's shape, with channels last."""
    value = node.output()
    order = channels_last(value.rank)
    pixels = lowering.formulas[node.sources[0]].transposed(order).cast(register_type(value.dtype))
    return pixels, permuted(value.shape, order)


def lower_pool(lowering: Lowering, node: Node) -> Formula:
    """Windows that overlap much are pooled along one axis at a time."""
    op, (pixels, shape) = node.op, _pixels(lowering, node)
    assert isinstance(op, ops.Pool)
    if (planar := planar_window(lowering, node, op.window, op.combine)) is not None:
        return planar
    overlaps = [taps / stride for taps, stride in zip(op.window, op.strides, strict=True)]
    axes = range(len(overlaps))
    is_separable = math.prod(overlaps) > sum(overlaps) + TAPS_IN_A_PASS
    for chosen in [[axis] for axis in axes] if is_separable else [axes]:
        window, strides, before, after = (
            tuple(values[axis] if axis in chosen else idle for axis in axes)
            for values, idle in ((op.window, 1), (op.strides, 1), (op.before, 0), (op.after, 0))
        )
        part = replace(op, strides=strides, before=before, after=after)  # type: ignore[arg-type]
        sizes = tuple(shape[axis] if axis - 1 in chosen else size for axis, size in enumerate(pixels.shape))
        pixels = _emit_window(lowering, part, pixels, sizes, window, None, op.combine)
    return channels_first(pixels).cast(node.output().dtype)


def lower_conv(lowering: Lowering, node: Node) -> Formula:
    op, value = underlying_op(node.op), node.output()
    assert isinstance(op, ops.Conv)
    outputs, depth, *window = map(fixed, node.sources[-1].shape)
    if 0 in (outputs, depth, *window):
        return Formula.filled(value.shape, 0, value.dtype)
    if depth == 1 and op.groups > 1 and outputs <= FEW_FILTERS * op.groups:
        if (planar := planar_window(lowering, node, window, "add", lowering.formulas[node.sources[1]])) is not None:
            return planar
        dtype = register_type(value.dtype)
        taps = lowering.reshaped(lowering.formulas[node.sources[1]], (outputs, math.prod(window))).transposed((1, 0))
        array = lowering.constant_array(taps)
        factors = lowering.view(taps.cast(dtype), -1) if array is None else constant_view(array.astype(dtype, "C"))
        pixels, shape = _pixels(lowering, node)
        pixels = _repeated_channels(lowering, pixels, outputs // op.groups)
        return channels_first(_emit_window(lowering, op, pixels, shape, (*window,), factors, "add")).cast(value.dtype)

    order = channels_last(value.rank)
    shape, is_padded = permuted(value.shape, order), any(size != 0 for size in (*op.before, *op.after))
    may_transform, target = lowering.device.winograd and suits_winograd(value), lowering.device.target
    may_halve = (op.groups == 1 or depth % 2 == 0) and min(outputs, depth * math.prod(window)) >= LEAST_FOR_HALF
    # Pairs of bfloat16 halve the multiplications, but Winograd does more.
    may_halve &= not may_transform or lowering.device.has_amx or target.is_arm
    operands = choose_operands(lowering, node, product(shape[:-1]), may_halve, is_padded)
    operands = replace(operands, left=operands.left.transposed(order))
    result, weights = temporary(operands.arithmetic.sums, shape), operands.weights
    if may_transform and operands.left.dtype == FLOAT32 and weights is not None and np.isfinite(weights).all():
        emit_winograd(lowering, op, operands.left, weights, result)
    else:
        _emit_dense(lowering, op, operands, result)
    sums = operands.corrected(lowering, Formula.of(result), lambda w: w.sum(tuple(range(1, w.ndim))))
    return channels_first(sums).cast(value.dtype)


def _emit_dense(lowering: Lowering, op: ops.Conv, operands: Operands, result: View) -> None:
    outputs, depth, *window = map(fixed, operands.right.shape)
    groups, rank, group = op.groups, len(result.shape), operands.arithmetic.group
    tile = gemm_tile(lowering, operands.arithmetic, product(result.shape[:-1]), outputs // groups)
    spare, none = -depth % group, (0,) * len(window)
    depth += spare
    grouped, order = (groups, outputs // groups, depth, *window), (0, *range(3, rank + 1), 2, 1)
    flat = (groups, math.prod(window) * depth, outputs // groups)
    if operands.weights is None:
        tile = snug_tile(lowering, operands.arithmetic.sums, outputs // groups)
        filters = lowering.reshaped(operands.right, grouped)
        if math.prod(window) > 1:  # Outputs go last in a copy of its own, which is a transpose in whole vectors.
            filters = Formula.of(lowering.stored(filters, (0, *range(2, rank + 1), 1)))
        matrix = lowering.reshaped(filters.transposed(order), flat)
        right = packed_each_run(lowering, matrix, tile)
    else:

        def by_tap(weights: Array) -> Array:
            return pad_axis(weights, 1, group).reshape(grouped).transpose(order).reshape(flat)

        right = packed_constant(lowering, operands.weights, tile, by_tap, ("taps", groups))
    if depth < FEW_CHANNELS and groups == 1 and window[-1] > 1 and op.dilations[-1] == 1:
        source = lowering.padded(operands.left, (0, *op.before, 0), (0, *op.after, spare), operands.padding)
        slides = window_axes(replace(op, before=none, after=none), source, [*window[:-1], 1])
        depth *= window[-1]
    else:
        if spare:
            source = lowering.padded(operands.left, (0, *none, 0), (0, *none, spare))
        else:
            source = lowering.view(operands.left, contiguous=-1)
        slides = window_axes(op, source, window)
    strides: Shape = (source.strides[0], *(slide.stride * slide.step for slide in slides))
    if all(slide.taps == 1 and slide.extent is None for slide in slides):
        slides = []
    left = View(source.address, (groups, *result.shape[:-1], depth), (depth * (groups > 1), *strides, 1))
    by_group = result.split(rank - 1, groups, outputs // groups).transposed((rank - 1, *range(rank - 1), rank))
    emit_gemm(lowering, by_group, left, right, tile, slides, operands.padding, are_pixels=True)
