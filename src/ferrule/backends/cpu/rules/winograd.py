"""Which convolutions are worth Winograd's transforms, and the operands of those kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ferrule import ops
from ferrule.backends.cpu.kernels.conv import winograd, winograd_1d
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile, choose_tile
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.backends.cpu.rules.operands import packed_constant
from ferrule.ir import Array, Output, Shape
from ferrule.ir.sizes import fixed, hint, product
from ferrule.ir.types import FLOAT32
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.steps import Store
from ferrule.lower.views import Address, View
from ferrule.lower.windows import WindowAxis, window_axes

# With fewer channels on either side, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_CHANNELS_ON_A_LINE = 16, 32
# The transformed weights are larger, which fewer results cannot pay for.
LEAST_RESULTS = 100
# An open line may be short. Larger weights would then take longer to read than they save, and triple the memory.
MOST_WEIGHTS_ON_AN_OPEN_LINE = 1 << 18
# The share of the patches' results that must be real ones.
LEAST_USE = 0.5


def _line_axis(op: ops.Conv, window: Shape) -> int | None:
    """The one spatial axis that a window extends along, if there is just one."""
    axes = [axis for axis, taps in enumerate(window) if (taps, op.before[axis], op.after[axis]) != (1, 0, 0)]
    return axes[0] if len(axes) == 1 else None


def suits_winograd(value: Output) -> bool:
    op, (outputs, depth, *window) = value.op, value.node.sources[-1].shape
    if not isinstance(op, ops.Conv) or set(op.strides) != {1}:
        return False
    (batch, _, *space), channels = map(hint, value.shape), min(hint(outputs) // op.groups, hint(depth))
    if (axis := _line_axis(op, (*window,))) is not None:
        axes, fits = [axis], op.groups == 1 and hint(window[axis]) >= 3 and channels >= LEAST_CHANNELS_ON_A_LINE
        if not isinstance(value.shape[2 + axis], int):
            fits = fits and hint(outputs * depth * window[axis]) <= MOST_WEIGHTS_ON_AN_OPEN_LINE
    else:
        axes, fits = [-2, -1], window[-2:] == [3, 3] and len(window) <= 3 and channels >= LEAST_CHANNELS
    if not fits or batch * math.prod(space) < LEAST_RESULTS:
        return False
    covered = product(winograd.RESULTS * winograd.patches_along(space[axis], op.dilations[axis]) for axis in axes)
    return math.prod(space[axis] for axis in axes) >= LEAST_USE * hint(covered)


def _with_layers(view: View, groups: int) -> View:
    """From (batch, *space, channels) to (groups, batch, layers, height, width, channels)."""
    view = view if len(view.shape) == 5 else view.split(0, view.shape[0], 1)
    return view.split(4, groups, view.shape[4] // groups).transposed((4, 0, 1, 2, 3, 5))


def _checked_axes(op: ops.Conv, source: View, window: Sequence[int]) -> list[WindowAxis]:
    """A patch may overhang the last result, so its taps are checked even where no padding is."""
    return [replace(x, extent=n) for x, n in zip(window_axes(op, source, window), source.shape[1:], strict=False)]


def emit_on_planes(
    lowering: Lowering,
    op: ops.Conv,
    source: View,
    result: View,
    panels: tuple[View, View],
    gains: Address,
    tile: MicroTile,
) -> None:
    """`panels` are the transformed weights and the direct ones."""
    depth = fixed(panels[1].shape[-2]) // 9
    slides = _checked_axes(op, source, (depth * op.groups // fixed(source.shape[-1]), 3, 3)[-len(op.strides) :])
    slides = [WindowAxis(1, 1, 1, 0, None, 0), *slides][-3:]
    zeros = constant_view(np.zeros(depth, FLOAT32)).address
    block = min(max(lowering.device.busy_bytes // (winograd.POINTS * depth * 4 * tile.rows), -(-16 // tile.rows)), 5)
    store, source = Store.plain(_with_layers(result, op.groups)), _with_layers(source, op.groups)
    lowering.emit(winograd.Winograd(store, source, (*slides,), zeros, *panels, gains, tile.fetching(), block))


def _emit_on_lines(
    lowering: Lowering, op: ops.Conv, axis: int, source: View, result: View, weights: Array, tile: MicroTile
) -> None:
    outputs, depth, *window = weights.shape
    zeros, gains = (constant_view(x).address for x in (np.zeros(depth, FLOAT32), winograd.channel_gains(weights, 1)))
    order = [*(other for other in range(len(window) + 1) if other != axis + 1), axis + 1, len(window) + 1]
    weights = weights.reshape(outputs, depth, -1)
    packed = packed_constant(lowering, weights, tile, winograd_1d.transform_weights, "winograd")
    direct = packed_constant(lowering, weights, tile, lambda w: w.transpose(2, 1, 0).reshape(-1, outputs), "direct")
    points = winograd_1d.segments_of(window[axis])[1] + winograd.RESULTS - 1
    block = min(max(lowering.device.busy_bytes // (points * depth * 4 * tile.rows), 3), 8)
    slides = (_checked_axes(op, source, window)[axis],)
    store, source = Store.plain(result.transposed(order)), source.transposed(order)
    lowering.emit(winograd_1d.Winograd1d(store, source, slides, zeros, packed, direct, gains, tile.fetching(), block))


def emit_winograd(lowering: Lowering, op: ops.Conv, formula: Formula, weights: Array, result: View) -> None:
    source, groups, (outputs, _, *window) = lowering.view(formula, contiguous=-1), op.groups, weights.shape
    tile = choose_tile(lowering.device.target, GemmTypes.plain(FLOAT32), outputs // groups)
    if (axis := _line_axis(op, (*window,))) is not None:
        return _emit_on_lines(lowering, op, axis, source, result, weights, tile)
    gains = constant_view(winograd.channel_gains(weights, groups)).address
    weights = weights[:, :, None] if len(window) == 2 else weights

    def flat(w: Array) -> Array:
        return winograd.by_tap(w, groups).reshape(groups, -1, outputs // groups)

    def transformed(w: Array) -> Array:
        return winograd.transform_weights(winograd.by_tap(w, groups))

    packed = packed_constant(lowering, weights, tile, transformed, ("winograd", groups))
    direct = packed_constant(lowering, weights, tile, flat, ("direct", groups))
    emit_on_planes(lowering, op, source, result, (packed, direct), gains, tile)
