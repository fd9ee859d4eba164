"""The lowering rules for matrix multiplication on the CPU: operand layouts and the micro-tile.

`kernels.gemm.driver` defines the words tile, panel, block, chunk and piece.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ferrule.backends.cpu.kernels.gemm import amx
from ferrule.backends.cpu.kernels.gemm.driver import ROWS_TO_HIDE_MEMORY, Gemm
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroTile, choose_tile
from ferrule.backends.cpu.kernels.gemm.saturation import ExtraSteps
from ferrule.backends.cpu.kernels.gemm.types import BFLOAT_PAIRS, BYTE_QUADS, GemmTypes
from ferrule.backends.cpu.rules.blocking import TYPICAL_ROWS, amx_blocking, tuned_blocking
from ferrule.backends.cpu.rules.operands import LEAST_FOR_HALF, choose_operands, packed_constant, packed_each_run
from ferrule.ir import DType, Node, Shape, Size
from ferrule.ir.sizes import ceil_divide, fixed, hint, product
from ferrule.lower.formula import Formula
from ferrule.lower.lowering import Lowering, constant_view
from ferrule.lower.reductions import reduced
from ferrule.lower.steps import Step, Store
from ferrule.lower.views import View, temporary
from ferrule.lower.windows import WindowAxis
from ferrule.ops.integer import IntegerGemm

# A single tile of rows waits for its weights, so there must be panels enough to keep every core fetching.
FEW_PANELS = 8
# With no more rows than this, a right side that is not constant is read where it lies.
ROWS_TO_PACK_FOR = 64
# A part of the depth has this many steps for each row, so that partial results are small beside the matrix.
DEPTH_FOR_A_ROW = 6
MAX_PARTS = 16
# Processors with a matrix unit have many cores.
AMX_THREADS = 8


def emit_gemm(
    lowering: Lowering,
    result: View,
    left: View,
    right: View,
    tile: MicroTile,
    slides: Sequence[WindowAxis] = (),
    padding: int = 0,
    are_pixels: bool = False,
) -> None:
    outside = None
    if any(slide.extent is not None for slide in slides):
        outside = constant_view(np.full(fixed(left.shape[-1]), padding, left.dtype)).address
    rows = hint(product(left.shape[len(right.shape) - 3 : -1]))
    tiles = max(math.ceil(rows / tile.rows), 1)
    key = ""
    if tile.is_amx:
        kind: type[Gemm] = amx.AmxGemm
        blocking = amx_blocking(tiles, right, AMX_THREADS, lowering.device.busy_bytes)
        tile = replace(tile, fetches=min(math.ceil(amx.SIDE / min(blocking.block, tiles)), 16))
    else:
        kind, (key, blocking) = Gemm, tuned_blocking(lowering.device, left, right, tile, slides)
        if tile.panel_step is not None:
            tile = tile.fetching()
        elif blocking.keeps_panels:  # Nothing is fetched ahead, so every row should meet a panel while it is near.
            blocking = replace(blocking, block=max(blocking.block, min(tiles, 16)))
        # Pixels are many, or one for each image. Tokens come in any number.
        heights = (1, 2, 4) if not are_pixels else () if rows >= TYPICAL_ROWS else (1, 3) if rows > tile.rows else (1,)
        blocking = replace(blocking, short_heights=heights)
    extra = None
    if tile.arithmetic.saturates:
        firsts, steps, weights = lowering.device.weights.extra_steps(right.address.buffer.array)
        extra = ExtraSteps(*(constant_view(x).address for x in (firsts, steps, weights))) if firsts[-1] else None
    lowering.emit(kind(Store.plain(result), left, tuple(slides), outside, right, tile, blocking, extra, key))


def lower_matmul(lowering: Lowering, node: Node) -> Formula:
    value = node.output()
    shape, right_shape = value.shape, node.sources[-1].shape
    depth = right_shape[-2]
    if 0 in (node.sources[0].shape[-1], depth):
        return Formula.filled(shape, 0, value.dtype)
    rows = product(shape[:-1]) if len(right_shape) == 2 else shape[-2]
    operands = choose_operands(
        lowering, node, rows, may_halve=min(hint(depth), hint(shape[-1])) >= LEAST_FOR_HALF, is_padded=False
    )
    if operands.weights is None and not isinstance(node.op, IntegerGemm):
        sums = _multiply_variables(lowering, operands.left, operands.right.cast(operands.left.dtype), rows, shape)
        return sums.cast(value.dtype)
    if operands.weights is None:
        tile = choose_tile(lowering.device.target, operands.arithmetic, shape[-1])
        right = packed_each_run(lowering, operands.right, tile)
    else:
        tile = gemm_tile(lowering, operands.arithmetic, rows, shape[-1])
        right = packed_constant(lowering, operands.weights, tile, lambda matrix: matrix, "matrix")
    sums = multiply_panels(lowering, operands.left, right, tile, temporary(tile.arithmetic.sums, shape))
    return operands.corrected(lowering, sums, lambda w: w.sum(-2, keepdims=True)).cast(value.dtype)


def lower_live_rows(lowering: Lowering, node: Node) -> Formula:
    live, steps = lowering.stored(lowering.formulas[node.sources[1]], (0, 1)), len(lowering.steps)
    result = lower_matmul(lowering, node)
    if lowering.steps[steps:] and type(kernel := (last := lowering.steps[-1]).action) is Gemm:
        lowering.steps[-1] = Step(replace(kernel, live=live.address), last.origins)
    return result


def snug_tile(lowering: Lowering, dtype: DType, columns: Size) -> MicroTile:
    """No wider than the columns, since spare ones would be filled on every run."""
    target = lowering.device.target
    vectors = ceil_divide(columns, target.lanes(dtype.itemsize)) if isinstance(columns, int) else 4
    return choose_tile(target, GemmTypes.plain(dtype), columns, vectors)


def _multiply_variables(lowering: Lowering, left: Formula, right: Formula, rows: Size, shape: Shape) -> Formula:
    """A right side that is not constant would be packed on every run, which only many rows can pay for."""
    *_, depth, columns = right.shape
    tile, view = snug_tile(lowering, left.dtype, columns), right.as_view()
    has_few_rows = hint(rows) <= ROWS_TO_PACK_FOR
    is_large = len(right.shape) == 2 and hint(depth * columns) * left.dtype.itemsize >= lowering.device.busy_bytes // 2
    if view is not None and view.strides[-1] == 1 and isinstance(columns, int) and columns >= tile.lanes:
        if has_few_rows and is_large and isinstance(depth, int):
            return lowering.reshaped(_multiply_in_parts(lowering, lowering.reshaped(left, (rows, depth)), view), shape)
        if columns == view.strides[-2] == tile.width:
            return multiply_panels(lowering, left, _as_panels(view, tile), tile, temporary(left.dtype, shape))
        if has_few_rows and columns % tile.lanes == 0:
            return _multiply_unpacked(lowering, left, view, temporary(left.dtype, shape))
    if view is not None and view.strides[0] == 1 and is_large and has_few_rows and hint(rows) >= tile.lanes // 2:
        # The transposed GEMM reads a transposed matrix as rows, and packs the small side instead.
        tile, result = snug_tile(lowering, left.dtype, rows), temporary(left.dtype, (columns, rows))
        panels = packed_each_run(lowering, lowering.reshaped(left, (rows, depth)).transposed((1, 0)), tile)
        return lowering.reshaped(
            multiply_panels(lowering, right.transposed((1, 0)), panels, tile, result).transposed((1, 0)), shape
        )
    return multiply_panels(lowering, left, packed_each_run(lowering, right, tile), tile, temporary(left.dtype, shape))


def _multiply_in_parts(lowering: Lowering, left: Formula, right: View) -> Formula:
    """Split-K: threads share out the depth, so that each reads one stretch of a large matrix, and reads it once."""
    rows, (depth, columns) = left.shape[0], map(fixed, right.shape)
    most = min(depth // (DEPTH_FOR_A_ROW * max(hint(rows), ROWS_TO_HIDE_MEMORY)), MAX_PARTS)
    parts = max((count for count in range(2, most + 1) if depth % count == 0), default=1)
    left = Formula.of(lowering.view(left, contiguous=-1)).split(1, parts, depth // parts).transposed((1, 0, 2))
    sums = _multiply_unpacked(
        lowering, left, right.split(0, parts, depth // parts), temporary(left.dtype, (parts, rows, columns))
    )
    return sums if parts == 1 else reduced(lowering, sums, (0,), "add")


def _multiply_unpacked(lowering: Lowering, left: Formula, right: View, result: View) -> Formula:
    """A last vector that would reach past the matrix is moved back, so it computes some columns a second time."""
    columns, lanes = fixed(right.shape[-1]), lowering.device.target.lanes(left.dtype.itemsize)
    spare = columns % lanes
    for start, count in [(0, columns - spare), *([(columns - lanes, lanes)] if spare else [])]:
        tile = replace(snug_tile(lowering, left.dtype, count), panel_step=None)
        panels = _as_panels(right.narrowed(len(right.shape) - 1, start, count), tile)
        multiply_panels(lowering, left, panels, tile, result.narrowed(len(result.shape) - 1, start, count))
    return Formula.of(result)


def _as_panels(matrix: View, tile: MicroTile) -> View:
    *batch, depth, columns = matrix.shape
    shape = (*batch, ceil_divide(columns, tile.width), depth, tile.width)
    return View(matrix.address, shape, (*matrix.strides[:-2], tile.width, *matrix.strides[-2:]))


def gemm_tile(lowering: Lowering, arithmetic: GemmTypes, rows: Size, columns: Size) -> MicroTile:
    is_large = min(hint(rows), hint(columns)) >= amx.LINES
    if lowering.device.has_amx and arithmetic in (BYTE_QUADS, BFLOAT_PAIRS) and is_large:
        return amx.amx_tile(arithmetic)
    tile = choose_tile(lowering.device.target, arithmetic, columns)
    if rows in (1, 2) and isinstance(columns, int) and columns < FEW_PANELS * tile.width:
        return choose_tile(lowering.device.target, arithmetic, columns, most_vectors=2)
    return tile


def _transposed_in_place(left: Formula, tile: MicroTile, columns: Size) -> View | None:
    """A transposed left side, if it is better read in place than copied. A weight's gradient has one."""
    view = left.as_view()
    if view is None or tile.arithmetic != GemmTypes.plain(view.dtype) or view.strides[-2] != 1:
        return None
    is_cheap = hint(columns) <= 6 * tile.width or hint(view.shape[-1]) <= ROWS_TO_PACK_FOR
    return view if is_cheap and isinstance(view.strides[-1], int) and view.strides[-1] > 1 else None


def multiply_panels(lowering: Lowering, formula: Formula, right: View, tile: MicroTile, result: View) -> Formula:
    shape, across = result.shape, _transposed_in_place(formula, tile, result.shape[-1])
    right = right.broadcast((*shape[:-2], *right.shape[-3:]))
    if (spare := -formula.shape[-1] % tile.arithmetic.group) != 0:
        none = (0,) * len(formula.shape)
        left = lowering.padded(formula, none, (*none[1:], spare))
    elif across is not None:
        left, tile = across, replace(tile, row_step=fixed(across.strides[-1]))
    else:
        left = lowering.view(formula, contiguous=-1)
    left = left.broadcast((*shape[:-1], left.shape[-1]))
    # Leading axes over which the right side does not change are just more rows.
    batch = max((axis + 1 for axis in range(len(shape) - 2) if right.strides[axis] != 0), default=0)
    right = View(right.address, (*shape[:batch], *right.shape[-3:]), (*right.strides[:batch], *right.strides[-3:]))
    emit_gemm(lowering, result, left, right, tile)
    return Formula.of(result)
