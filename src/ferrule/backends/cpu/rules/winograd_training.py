"""Winograd's F(4x4, 3x3) where the weights change from run to run, and for the gradient of those weights.

A result is `A' ((G w G') * (B' x B)) A`, so the weights' gradient is `G' (sum of (B' x B) * (A g A')) G`.
"""

from __future__ import annotations

from dataclasses import replace

from ferrule import ops
from ferrule.backends.cpu.kernels.conv.patch_transform import Matrix, PatchTransform
from ferrule.backends.cpu.kernels.conv.winograd import POINTS, RESULTS, SIDE, WEIGHT_TRANSFORM
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile, choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.cpu.rules import conv, conv_backward
from ferrule.backends.cpu.rules.matmul import emit_gemm
from ferrule.backends.cpu.rules.winograd import emit_on_planes
from ferrule.ir import Node, Shape
from ferrule.ir.sizes import ceil_divide, fixed, hint, product
from ferrule.ir.types import FLOAT32
from ferrule.lower.formula import Formula, apply
from ferrule.lower.lowering import Lowering
from ferrule.lower.reductions import reduced
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, Buffer, View, dense_view, permuted, temporary, without_unit_strides
from ferrule.lower.windows import channels_first, channels_last
from ferrule.ops.derivatives import ConvWeightGradient

_G = tuple(map(tuple, WEIGHT_TRANSFORM.tolist()))
_A = ((1, 0, 0, 0), (1, 1, 1, 1), (1, -1, 1, -1), (1, 2, 4, 8), (1, -2, 4, -8), (0, 0, 0, 1))
_B_TURNED = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
# With fewer channels the transforms cost more than the multiplications that they save.
LEAST_CHANNELS = 32


def _tile(lowering: Lowering, op: ops.Conv | ConvWeightGradient, weights: Shape, results: Shape) -> MicroTile | None:
    """The tile, if Winograd pays. The weights are transformed in every run, which takes as many pixels as channels."""
    if not lowering.device.winograd or (weights[2:], op.strides, op.dilations, op.groups) != (
        (3, 3),
        (1, 1),
        (1, 1),
        1,
    ):
        return None
    outputs, inputs = map(fixed, weights[:2])
    batch, _, height, width = map(hint, results)
    if min(outputs, inputs) < LEAST_CHANNELS or min(height, width) < 6 or batch * height * width < max(outputs, inputs):
        return None
    tile = choose_tile(lowering.device.target, GemmTypes.plain(FLOAT32), outputs)
    return None if outputs % tile.width or inputs % tile.lanes else tile


def _view(address: Address, shape: Shape, strides: Shape) -> View:
    return View(address, shape, without_unit_strides(shape, strides))


def _transform(lowering: Lowering, matrix: Matrix, source: View, target: View) -> None:
    lowering.emit(PatchTransform(Store.plain(target), source, matrix))


def _gains(lowering: Lowering, taps: View) -> Address:
    """`winograd.channel_gains`, from (3, 3, panels, inputs, tile width)."""
    largest = reduced(lowering, apply("absolute", FLOAT32, [Formula.of(taps)]), (0, 1, 2), "maximum")
    largest = reduced(lowering, largest, (4,), "maximum")

    def at_least(formula: Formula, least: float) -> Formula:
        return apply("maximum", FLOAT32, [formula, Formula.filled(formula.shape, least, FLOAT32)])

    top = at_least(reduced(lowering, largest, (3,), "maximum").broadcast(largest.shape), 2**-126)
    return lowering.stored(at_least(apply("divide", FLOAT32, [largest, top]), 2**-20)).address


def lower_conv(lowering: Lowering, node: Node) -> Formula:
    op, value, weights = node.op, node.output(), lowering.formulas[node.sources[1]]
    assert isinstance(op, ops.Conv)
    changes = value.dtype == FLOAT32 and lowering.constant_array(weights) is None
    if not changes or (tile := _tile(lowering, op, weights.shape, value.shape)) is None:
        return conv.lower_conv(lowering, node)
    outputs, depth = map(fixed, weights.shape[:2])
    source = lowering.view(lowering.formulas[node.sources[0]].transposed(channels_last(4)), contiguous=-1)
    # Outputs go last in a copy of its own, which is a transpose in whole vectors.
    by_tap = Formula.of(lowering.stored(weights, (1, 2, 3, 0))).transposed((2, 3, 1, 0))
    panels = outputs // tile.width
    direct, packed = (temporary(FLOAT32, (panels, side, side, depth, tile.width)) for side in (3, SIDE))
    taps = direct.transposed((1, 2, 0, 3, 4))
    lowering.write(by_tap.split(3, panels, tile.width).transposed((0, 1, 3, 2, 4)), taps)
    runs = [view.transposed((1, 2, 0, 3, 4)).split(3, depth // tile.lanes, tile.lanes) for view in (direct, packed)]
    _transform(lowering, _G, *runs)
    packed, direct = (
        dense_view(view.address.buffer, (1, panels, points * depth, tile.width))
        for view, points in ((packed, POINTS), (direct, 9))
    )
    result = temporary(FLOAT32, permuted(value.shape, channels_last(4)))
    emit_on_planes(lowering, op, source, result, (packed, direct), _gains(lowering, taps), tile)
    return channels_first(Formula.of(result))


def _patches_in_panels(
    lowering: Lowering, matrix: Matrix, pixels: Formula, before: Shape, grid: Shape, width: int
) -> View:
    """The transformed patches of an image that is padded to hold them, as (36, panels, patches, `width`)."""
    side, (batch, *space, channels) = len(matrix[0]), pixels.shape
    after = [n * RESULTS + side - RESULTS - low - size for n, low, size in zip(grid, before, space, strict=True)]
    if any(size != 0 for size in (*before, *after)):
        source = lowering.padded(pixels, (0, *before, 0), (0, *after, 0))
    else:
        source = lowering.view(pixels, contiguous=-1)
    panels, patches, (item, down, across, _) = channels // width, batch * product(grid), source.strides
    # One line more than needed, so that the 36 planes do not all fall into the same cache sets.
    plane, units = patches * channels + 16, (batch, grid[0], panels, grid[1], width)
    address, line = Address(Buffer(FLOAT32, POINTS * plane)), grid[1] * width
    _transform(
        lowering,
        matrix,
        _view(source.address, (side, side, *units), (down, across, item, down * RESULTS, width, across * RESULTS, 1)),
        _view(address, (SIDE, SIDE, *units), (SIDE * plane, plane, grid[0] * line, line, patches * width, width, 1)),
    )
    return _view(address, (POINTS, panels, patches, width), (plane, patches * width, width, 1))


def lower_weight_gradient(lowering: Lowering, node: Node) -> Formula:
    op, value = node.op, node.output()
    assert isinstance(op, ConvWeightGradient)
    results = node.sources[1].shape
    if value.dtype != FLOAT32 or (tile := _tile(lowering, op, value.shape, results)) is None:
        return conv_backward.lower_weight_gradient(lowering, node)
    x, gradient = (lowering.formulas[source].transposed(channels_last(4)) for source in node.sources)
    (outputs, inputs), lanes = map(fixed, value.shape[:2]), tile.lanes
    grid = tuple(ceil_divide(size, RESULTS) for size in results[2:])
    left = _patches_in_panels(lowering, _B_TURNED, x, op.before, grid, lanes).transposed((0, 1, 3, 2))
    right = _patches_in_panels(lowering, _A, gradient, (0, 0), grid, tile.width)
    plane = inputs * outputs + 16
    address = Address(Buffer(FLOAT32, POINTS * plane))
    sums = _view(address, (POINTS, inputs // lanes, lanes, outputs), (plane, lanes * outputs, outputs, 1))
    emit_gemm(lowering, sums, left, right, replace(tile, row_step=lanes))
    # With inputs ahead of taps, the weights' own layout is one plain transpose away.
    taps = temporary(FLOAT32, (3, 3, inputs, 1, outputs), (2, 0, 1, 3, 4))
    points = _view(address, (SIDE, SIDE, inputs, 1, outputs), (SIDE * plane, plane, outputs, 0, 1))
    _transform(lowering, tuple(zip(*_G, strict=True)), points, taps)
    weights = lowering.stored(Formula.of(taps).transposed((4, 2, 0, 1, 3)), range(5))
    return lowering.reshaped(Formula.of(weights), value.shape)
