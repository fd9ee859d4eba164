"""The gradient of a convolution's weights, as a GEMM on NHWC data.

M is taps times input channels, N is output channels, and K is every output pixel of the batch. A is the input, read in
place. B is the gradient of the output.

    for each part of K, group, panel of NR columns and block of rows (parallel):
        for each few lines of pixels:
            pack those lines of B into scratch memory
            for each tile of MR rows: micro-kernel
        epilogue and store
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.microkernel import MicroKernelTable, MicroTile, RowSplit
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.codegen.loops import each_width
from ferrule.ir import Shape, Size
from ferrule.ir.sizes import ceil_divide, hint, product
from ferrule.ir.types import INT64
from ferrule.lower.formula import Formula
from ferrule.lower.steps import Kernel
from ferrule.lower.views import View

# Bytes of the gradient that are packed at a time. They stay in L1 while every tile of a block reads them.
PIECE_BYTES = 24 << 10
BLOCK_TILES = 32


@dataclass(frozen=True)
class ConvBackwardWeights(Kernel):
    """The store is (parts, groups, *window, inputs, outputs). Each part is the sum over its share of the pixels.

    `corner` is the first window, as (groups, *window, inputs), and `moves` the strides from it to the others.
    `gradient` is (groups, batch, *space, outputs).
    """

    label = "ConvBackwardWeights"

    corner: View
    moves: Shape
    gradient: Formula
    tile: MicroTile

    @property
    def operations(self) -> Size:
        return 2 * (product(self.gradient.shape[1:-1]) // self.store.view.shape[0]) * product(self.store.view.shape)


def emit_conv_backward_weights(kernel: ConvBackwardWeights, emitter: CpuEmitter) -> None:
    builder, tile, corner, dtype = emitter.builder, kernel.tile, kernel.corner, kernel.corner.dtype
    parts, groups, *_, columns = kernel.store.view.shape
    row_shape, line_shape, length = corner.shape[1:], kernel.gradient.shape[1:-2], kernel.gradient.shape[-2]
    rows, lines = hint(product(row_shape)), product(line_shape)
    split = RowSplit(emitter, rows, tile)
    blocks, most = ceil_divide(split.count, BLOCK_TILES), min(split.count, BLOCK_TILES) * tile.rows
    together = max(PIECE_BYTES // (max(hint(length), 1) * tile.width * dtype.itemsize), 1)
    tiles = MicroKernelTable(emitter, tile, split.heights, columns)
    starts, table = emitter.scratch(INT64, most), emitter.scratch(INT64, together * most)
    sums, panel = emitter.scratch(dtype, most * tile.width), emitter.scratch(dtype, together * length * tile.width)
    zero = builder.constant(0, dtype, tile.lanes)
    cost = ceil_divide(lines, parts) * length * (most // 2 + 2) * tile.vectors + most * 10

    with emitter.each_unit((parts, groups, ceil_divide(columns, tile.width), blocks), cost) as (
        part,
        group,
        number,
        block,
    ):
        first, end = (n * split.count // blocks for n in (block, block + 1))
        top, left = split.start(first), number * tile.width
        height = split.start(end) - top
        with builder.loop(0, height) as row:
            starts[row] = emitter.at(corner, [group, *emitter.unflatten(top + row, row_shape)]).address()
        with builder.loop(0, height * tile.width, tile.lanes) as offset:
            sums[offset] = zero

        def prepare(slot: Any, line: Any) -> None:
            place = emitter.unflatten(line, line_shape)
            shift = emitter.offset(place, kernel.moves) * dtype.itemsize
            emitter.each_vector(height, 4, lambda i, n: (table + (slot * most + i)).store((starts + i).load(n) + shift))

            def pack(width: int) -> None:
                with builder.loop(0, emitter.size(length)) as pixel:
                    source = RowEvaluator(emitter, kernel.gradient, [group, *place, pixel])
                    target = panel + (slot * emitter.size(length) + pixel) * tile.width
                    if width % tile.lanes:  # Stray bits in the spare lanes could be slow subnormal numbers.
                        target[width - width % tile.lanes] = zero
                    for start in range(0, width, tile.lanes):
                        target[start] = source.compute(left + start, min(tile.lanes, width - start))

            each_width(emitter, number, tile.width, columns, pack)

        begin, stop = (n * emitter.size(lines) // emitter.size(parts) for n in (part, part + 1))
        with builder.loop(begin, stop, together) as line:
            count = builder.least(together, stop - line)
            with builder.loop(0, count) as slot:
                prepare(slot, line + slot)
            with builder.loop(first, end) as index:
                row = split.start(index) - top
                tiles.multiply(
                    split.height(index),
                    table + row,
                    emitter.size(length),
                    panel,
                    sums + row * tile.width,
                    tile.width,
                    number=number,
                    adds=1,
                    taps=(count, most),
                )

        with builder.loop(0, height) as row:
            writer = EpilogueWriter(emitter, kernel.store, [part, group, *emitter.unflatten(top + row, row_shape)])
            each_width(
                emitter, number, tile.width, columns, lambda width: writer.copy(sums + row * tile.width, left, width)
            )
