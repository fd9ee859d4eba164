"""3x3 convolution on NHWC data by Winograd's F(4x4, 3x3): 36 multiplications for 16 results, in place of 144.

A patch is the 6x6 input pixels behind 4x4 results. One kernel runs all three phases, so that they stay in cache:

    for each block of patches and panel of NR filters (parallel):
        transform the inputs to 36 matrices of patches x channels, unless this thread just did
        for each of the 36: multiply by the transformed weights (micro-kernel)
        for each patch: transform back; epilogue and store

The transforms mix all 36 pixels of a patch, so the rounding error of the largest reaches every result. A patch with a
NaN, an infinity or an outlier is therefore computed directly, from a second copy of the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroKernelTable, MicroTile, RowSplit
from ferrule.codegen import scalar
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.codegen.loops import each_width, regroup
from ferrule.codegen.reduce import across_lanes
from ferrule.codegen.windows import tap_offset, window_pointer
from ferrule.ir import Array, Size
from ferrule.ir.sizes import ceil_divide, fixed, product
from ferrule.ir.types import FLOAT32, INT32, INT64
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import Address, View
from ferrule.lower.windows import WindowAxis

RESULTS, SIDE = 4, 6
POINTS = SIDE * SIDE
# A patch is judged by its 3x3 cells of 2x2 pixels. Their sums of squares may differ by this factor.
CELLS, MOST_ENERGY_RATIO = 3, 1024

# The transforms interpolate at 0, 1, -1, 2, -2 and infinity.
_WEIGHT_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def transform_weights(weights: Array) -> Array:
    """(out, in, 3, 3) as (36 * in, out)."""
    taps = weights.transpose(2, 3, 1, 0).reshape(9, -1)
    return (np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM).astype(np.float32) @ taps).reshape(-1, len(weights))


def channel_gains(weights: Array) -> Array:
    """How much each input channel counts, from 1 down to a floor that keeps squares clear of subnormal numbers."""
    largest = np.abs(weights).max((0, 2, 3)).astype(np.float32)
    return np.maximum(largest / (largest.max() or 1), np.float32(2**-20))


def _lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """The sum of each vector's lanes, side by side in as few vectors as hold them. Spare lanes are zero."""
    lanes, zero = vectors[0].lanes, vectors[0].builder.constant(0, FLOAT32, vectors[0].lanes)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], zero], strict=False)
        vectors = [a.pick(range(0, 2 * lanes, 2), b) + a.pick(range(1, 2 * lanes, 2), b) for a, b in pairs]
    return list(vectors)


def _is_uneven(energies: Sequence[Value], tall: Any, wide: Any) -> Value:
    """Whether a cell is not finite, or outweighs one that the `tall` by `wide` stored results read.

    Along each axis a window holds one whole cell: the first for result 0, the second for 1 and 2, the third for 3.
    """
    builder, sums = energies[0].builder, _lane_sums(energies)
    largest = across_lanes("maximum", reduce(partial(scalar.compute, "maximum"), sums))
    uneven = ~(largest < np.inf)
    for number, cells in enumerate(sums):
        places = [divmod(number * cells.lanes + lane, CELLS) for lane in range(cells.lanes)]
        rows, columns = (
            builder.vector([builder.constant(2 * place[axis], INT32) for place in places]) for axis in (0, 1)
        )
        is_read = (rows <= builder.value(tall).to(INT32)) & (columns <= builder.value(wide).to(INT32))
        uneven |= builder.any(is_read & (cells < largest * (1 / MOST_ENERGY_RATIO)))
    return uneven


def _transform_inputs(d: Sequence[Value]) -> list[Value]:
    scaled = d[0].builder.multiply_add
    a, b, c, e = scaled(d[2], -4, d[4]), scaled(d[1], -4, d[3]), d[4] - d[2], d[3] - d[1]
    return [scaled(d[0] - d[2], 4, c), a + b, a - b, scaled(e, 2, c), scaled(e, -2, c), scaled(e, -4, d[5] - d[3])]


def _transform_results(m: Sequence[Value]) -> list[Value]:
    scaled = m[0].builder.multiply_add
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, scaled(d, 2, b), scaled(c, 4, a), scaled(d, 8, b) + m[5]]


@dataclass(frozen=True)
class Winograd(Kernel):
    """The store's axes are (batch, height, width, channels). `weights` is (panels, 36 * in channels, tile width).

    `direct` is the same for the 9 taps as they are, and `gains` holds the `channel_gains`.

    A unit of work is `block` tiles of patches by one panel. A thread transforms a block once for all its panels.
    """

    label = "Winograd"

    source: View
    slides: tuple[WindowAxis, WindowAxis]
    zeros: Address
    weights: View
    direct: View
    gains: Address
    tile: MicroTile
    block: int

    @property
    def operations(self) -> Size:
        return 2 * 9 * self.source.shape[-1] * product(self.store.view.shape)


def emit_winograd(kernel: Winograd, emitter: CpuEmitter) -> None:
    builder, tile, lanes = emitter.builder, kernel.tile, kernel.tile.lanes
    batch, height, width, columns = kernel.store.view.shape
    _, store, _ = regroup([1] * 4, kernel.store)
    depth, panels = fixed(kernel.weights.shape[1]) // POINTS, kernel.weights.shape[0]
    patch_grid = (batch, ceil_divide(height, RESULTS), ceil_divide(width, RESULTS))
    patches, most = product(patch_grid), kernel.block * tile.rows
    blocks = ceil_divide(patches, most)
    # One line more than needed, so that the 36 planes do not all fall into the same cache sets.
    input_plane, result_plane = most * depth + 16, most * tile.width + 16

    pixels, table = emitter.scratch(INT64, POINTS * most), emitter.scratch(INT64, POINTS * most)
    uneven = emitter.scratch(INT64, most)
    inputs, results = emitter.scratch(FLOAT32, POINTS * input_plane), emitter.scratch(FLOAT32, POINTS * result_plane)
    halfway = emitter.scratch(FLOAT32, POINTS * lanes)
    patch_results = emitter.scratch(FLOAT32, RESULTS * RESULTS * tile.width)
    split = RowSplit(emitter, emitter.size(patches), tile)
    tiles = MicroKernelTable(emitter, tile, split.heights, columns)
    direct_tiles = MicroKernelTable(emitter, replace(tile, fetches=0), {RESULTS}, columns)
    energies = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(CELLS * CELLS)]
    with builder.loop(0, POINTS) as point, builder.loop(0, most) as row:
        table[point * most + row] = (inputs + (point * input_plane + row * depth)).address()

    def stored_extent(y: Any, x: Any) -> tuple[Any, Any]:
        return builder.least(RESULTS, emitter.size(height) - y * RESULTS), builder.least(
            RESULTS, emitter.size(width) - x * RESULTS
        )

    def transform_channels(corners: Pointer, target: Any, channel: Any, count: int) -> None:
        gains = (emitter.pointer(kernel.gains) + channel).load(count)
        for i in range(SIDE):
            row = [(builder.pointer(corners[i * SIDE + j], FLOAT32) + channel).load(count) for j in range(SIDE)]
            for j, pixel in enumerate(row):
                energy, pixel = energies[i // 2 * CELLS + j // 2], builder.padded(pixel * gains, lanes)
                energy.value = builder.multiply_add(pixel, pixel, energy.value)
            for j, value in enumerate(_transform_inputs(row)):
                halfway[(i * SIDE + j) * lanes] = value
        with builder.loop(0, SIDE) as j:
            column = [(halfway + (j + i * SIDE) * lanes).load(count) for i in range(SIDE)]
            for i, value in enumerate(_transform_inputs(column)):
                (target + (j * input_plane + channel))[i * SIDE * input_plane] = value

    transformed = builder.variable(-1)
    with emitter.each_unit((blocks, panels), most * POINTS * depth * tile.vectors // 2) as (block, number):
        first, end = (n * split.count // emitter.size(blocks) for n in (block, block + 1))
        top, bottom = split.start(first), split.start(end)
        with builder.when(transformed.value.differs(block)), builder.loop(top, bottom) as patch:
            transformed.value = block
            (item, y, x), corners = emitter.unflatten(patch, patch_grid), pixels + (patch - top) * POINTS
            with builder.loop(0, SIDE) as i:
                reaches = [
                    tap_offset(emitter, kernel.slides[0], y, i),
                    tap_offset(emitter, kernel.slides[1], x, builder.ramp(SIDE)),
                ]
                corners[i * SIDE] = window_pointer(
                    emitter, emitter.at(kernel.source, [item]), reaches, emitter.pointer(kernel.zeros)
                )
            target = inputs + (patch - top) * depth
            for energy in energies:
                energy.value = 0
            emitter.each_vector(depth, lanes, partial(transform_channels, corners, target))
            uneven[patch - top] = _is_uneven([energy.value for energy in energies], *stored_extent(y, x)).to(INT64)

        with builder.loop(0, POINTS) as point, builder.loop(first, end) as index:
            row, panel = split.start(index) - top, emitter.at(kernel.weights, [number, point * depth])
            following = panel + max(depth, 128) * tile.width
            ahead = tiles.fetch_share(following, depth * tile.width * 4, depth, index - first, end - first)
            sums = results + (point * result_plane + row * tile.width)
            rows = table + (point * most + row)
            tiles.multiply(split.height(index), rows, depth, panel, sums, tile.width, number=number, ahead=ahead)

        with builder.loop(top, bottom) as patch:
            item, y, x = emitter.unflatten(patch, patch_grid)
            with builder.loop(0, builder.least(tile.width, columns - number * tile.width), lanes) as channel:
                sums = results + ((patch - top) * tile.width + channel)
                rows = [[(sums + (i * SIDE + j) * result_plane).load(lanes) for j in range(SIDE)] for i in range(SIDE)]
                for j, column in enumerate(zip(*map(_transform_results, rows), strict=True)):
                    for i, value in enumerate(_transform_results(column)):
                        (patch_results + channel)[(i * RESULTS + j) * tile.width] = value
            with (
                builder.when(uneven[patch - top].differs(0), rarely=True),
                builder.loop(0, RESULTS) as i,
                builder.loop(0, 3) as tap_row,
            ):
                direct_tiles.multiply(
                    RESULTS,
                    pixels + ((patch - top) * POINTS + (i + tap_row) * SIDE),
                    depth,
                    emitter.at(kernel.direct, [number, tap_row * 3 * depth]),
                    patch_results + i * RESULTS * tile.width,
                    tile.width,
                    number=number,
                    adds=tap_row,
                    taps=(3, 1),
                )

            def finish(count: Any, item: Any = item, y: Any = y, x: Any = x) -> None:
                tall, wide = stored_extent(y, x)
                with builder.loop(0, tall) as i, builder.loop(0, wide) as j:
                    source = patch_results + (i * RESULTS + j) * tile.width
                    writer = EpilogueWriter(emitter, store, [item, y * RESULTS + i, x * RESULTS + j])
                    writer.copy(source, number * tile.width, count, tile.vectors)

            each_width(emitter, number, tile.width, columns, finish)
