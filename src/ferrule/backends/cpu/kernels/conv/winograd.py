"""3x3 convolution on NHWC data by Winograd's F(4x4, 3x3): 36 multiplications for 16 results, in place of 144.

A patch is the 6x6 input pixels behind 4x4 results, which lie a dilation apart. In three dimensions, the window's taps
along the first axis count as more channels. One kernel runs all three phases, so that they stay in cache:

    for each group, block of patches and panel of NR filters (parallel):
        transform the inputs to 36 matrices of patches x channels, unless this thread just did
        for each of the 36: multiply by the transformed weights (micro-kernel)
        for each patch: transform back; epilogue and store

The transforms mix all 36 pixels of a patch, so the rounding error of the largest reaches every result. A patch with a
NaN, an infinity or an outlier is therefore computed directly, from a second copy of the weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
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
WEIGHT_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def by_tap(weights: Array, groups: int) -> Array:
    """(out, in, layers, 3, 3) as (groups, 9, layers * in, out of a group)."""
    outputs, depth, layers = weights.shape[:3]
    taps = weights.reshape(groups, -1, depth, layers, 9).transpose(0, 4, 3, 2, 1)
    return taps.reshape(groups, 9, layers * depth, outputs // groups)


def transform_weights(taps: Array) -> Array:
    """What `by_tap` gives, as (groups, 36 * layers * in, out of a group)."""
    points = np.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM).astype(np.float32) @ taps.reshape(len(taps), 9, -1)
    return points.reshape(len(taps), -1, taps.shape[-1])


def channel_gains(weights: Array, groups: int) -> Array:
    """How much each input channel counts, from 1 down to a floor that keeps squares clear of subnormal numbers."""
    sizes = np.abs(weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size))
    largest = sizes.max(1).max(-1).astype(np.float32)
    tops = largest.max(1, keepdims=True)
    return np.maximum(largest / np.where(tops, tops, 1), np.float32(2**-20))


def lane_sums(vectors: Sequence[Value]) -> list[Value]:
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
    builder, sums = energies[0].builder, lane_sums(energies)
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
    """The axes of the store and the source are (groups, batch, layers, height, width, channels).

    `weights` is (groups, panels, 36 * K, tile width), where K is the layers of the window times the channels. `direct`
    is the same for the 9 taps as they are, and `gains` holds the `channel_gains`.

    A unit of work is `block` tiles of patches by one panel. A thread transforms a block once for all its panels.
    """

    label = "Winograd"

    source: View
    slides: tuple[WindowAxis, ...]
    zeros: Address
    weights: View
    direct: View
    gains: Address
    tile: MicroTile
    block: int

    @property
    def operations(self) -> Size:
        return 2 * self.direct.shape[-2] * product(self.store.view.shape)


def patches_along(results: Size, dilation: int) -> Size:
    return ceil_divide(results, RESULTS * dilation) * dilation


def emit_winograd(kernel: Winograd, emitter: CpuEmitter) -> None:
    builder, tile, lanes = emitter.builder, kernel.tile, kernel.tile.lanes
    groups, *images, height, width, columns = kernel.store.view.shape
    _, store, _ = regroup([1] * 6, kernel.store)
    (along, *plane), channels = kernel.slides, fixed(kernel.source.shape[-1])
    depth, panels, gaps = along.taps * channels, kernel.weights.shape[1], [axis.dilation for axis in plane]
    patch_grid = (*images, *map(patches_along, (height, width), gaps))
    patches, most, listed = product(patch_grid), kernel.block * tile.rows, along.taps * POINTS
    blocks = ceil_divide(patches, most)
    # One line more than needed, so that the 36 planes do not all fall into the same cache sets.
    input_plane, result_plane = most * depth + 16, most * tile.width + 16

    pixels, table = emitter.scratch(INT64, listed * most), emitter.scratch(INT64, most)
    uneven = emitter.scratch(INT64, most)
    inputs, results = emitter.scratch(FLOAT32, POINTS * input_plane), emitter.scratch(FLOAT32, POINTS * result_plane)
    halfway = emitter.scratch(FLOAT32, POINTS * lanes)
    patch_results = emitter.scratch(FLOAT32, RESULTS * RESULTS * tile.width)
    split = RowSplit(emitter, emitter.size(patches), tile)
    tiles = MicroKernelTable(emitter, tile, split.heights, columns)
    direct_tiles = MicroKernelTable(emitter, replace(tile, fetches=0), {RESULTS}, columns)
    energies = [builder.variable(builder.constant(0, FLOAT32, lanes)) for _ in range(CELLS * CELLS)]
    with builder.loop(0, most) as row:
        table[row] = (inputs + row * depth).address()

    def first_result(patch: Any) -> list[Any]:
        item, layer, *place = emitter.unflatten(patch, patch_grid)
        return [item, layer, *(n // gap * (RESULTS * gap) + n % gap for n, gap in zip(place, gaps, strict=True))]

    def stored_extent(y: Any, x: Any) -> Iterator[Any]:
        for start, size, gap in zip((y, x), (height, width), gaps, strict=True):
            yield builder.least(RESULTS, (emitter.size(size + gap - 1) - start) // gap)

    def transform_channels(corners: Pointer, gains: Pointer, target: Any, channel: Any, count: int) -> None:
        factors = (gains + channel).load(count)
        for i in range(SIDE):
            row = [(builder.pointer(corners[i * SIDE + j], FLOAT32) + channel).load(count) for j in range(SIDE)]
            for j, pixel in enumerate(row):
                energy, pixel = energies[i // 2 * CELLS + j // 2], builder.padded(pixel * factors, lanes)
                energy.value = builder.multiply_add(pixel, pixel, energy.value)
            for j, value in enumerate(_transform_inputs(row)):
                halfway[(i * SIDE + j) * lanes] = value
        with builder.loop(0, SIDE) as j:
            column = [(halfway + (j + i * SIDE) * lanes).load(count) for i in range(SIDE)]
            for i, value in enumerate(_transform_inputs(column)):
                (target + (j * input_plane + channel))[i * SIDE * input_plane] = value

    transformed, cost = builder.variable(-1), most * POINTS * depth * tile.vectors // 2
    with emitter.each_unit((groups, blocks, panels), cost) as (group, block, number):
        first, end = (n * split.count // emitter.size(blocks) for n in (block, block + 1))
        top, bottom, key = split.start(first), split.start(end), group * emitter.size(blocks) + block
        with builder.when(transformed.value.differs(key)), builder.loop(top, bottom) as patch:
            transformed.value = key
            (item, layer, y, x), gains = first_result(patch), emitter.pointer(kernel.gains) + group * channels
            for energy in energies:
                energy.value = 0
            with builder.loop(0, along.taps) as tap:
                corners = pixels + ((patch - top) * listed + tap * POINTS)
                with builder.loop(0, SIDE) as i:
                    places = zip(kernel.slides, (layer, y, x), (tap, i, builder.ramp(SIDE)), strict=True)
                    reaches = [tap_offset(emitter, *place) for place in places]
                    image = emitter.at(kernel.source, [group, item])
                    corners[i * SIDE] = window_pointer(emitter, image, reaches, emitter.pointer(kernel.zeros))
                target = inputs + ((patch - top) * depth + tap * channels)
                emitter.each_vector(channels, lanes, partial(transform_channels, corners, gains, target))
            uneven[patch - top] = _is_uneven([energy.value for energy in energies], *stored_extent(y, x)).to(INT64)

        with builder.loop(0, POINTS) as point, builder.loop(first, end) as index:
            row, panel = split.start(index) - top, emitter.at(kernel.weights, [group, number, point * depth])
            following = panel + max(depth, 128) * tile.width
            ahead = tiles.fetch_share(following, depth * tile.width * 4, depth, index - first, end - first)
            sums, tall = results + (point * result_plane + row * tile.width), split.height(index)
            tiles.multiply(
                tall, table + row, depth, panel, sums, tile.width, number=number, skip=point * input_plane, ahead=ahead
            )

        with builder.loop(top, bottom) as patch:
            item, layer, y, x = first_result(patch)
            with builder.loop(0, builder.least(tile.width, columns - number * tile.width), lanes) as channel:
                sums = results + ((patch - top) * tile.width + channel)
                rows = [[(sums + (i * SIDE + j) * result_plane).load(lanes) for j in range(SIDE)] for i in range(SIDE)]
                for j, column in enumerate(zip(*map(_transform_results, rows), strict=True)):
                    for i, value in enumerate(_transform_results(column)):
                        (patch_results + channel)[(i * RESULTS + j) * tile.width] = value
            with (
                builder.when(uneven[patch - top].differs(0), rarely=True),
                builder.loop(0, RESULTS) as i,
                builder.loop(0, 9) as tap,
            ):
                direct_tiles.multiply(
                    RESULTS,
                    pixels + ((patch - top) * listed + (i + tap // 3) * SIDE + tap % 3),
                    channels,
                    emitter.at(kernel.direct, [group, number, tap * depth]),
                    patch_results + i * RESULTS * tile.width,
                    tile.width,
                    number=number,
                    adds=tap,
                    taps=(along.taps, POINTS),
                )

            def finish(count: Any, image: Any = (group, item, layer), y: Any = y, x: Any = x) -> None:
                tall, wide = stored_extent(y, x)
                with builder.loop(0, tall) as i, builder.loop(0, wide) as j:
                    source = patch_results + (i * RESULTS + j) * tile.width
                    writer = EpilogueWriter(emitter, store, [*image, y + i * gaps[0], x + j * gaps[1]])
                    writer.copy(source, number * tile.width, count, tile.vectors)

            each_width(emitter, number, tile.width, columns, finish)
