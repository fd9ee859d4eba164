"""Matrix products and dense or grouped convolutions: rows read in place, times panels packed for the tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import Emitter, Writer, formula_cost, regroup
from ferrule.backends.cpu.kernels.tile import UNROLL, RowSplit, Tile, Tiles
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, product
from ferrule.ir.types import INT64
from ferrule.llvm.builder import UINT8, Pointer, Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import Address, View, coalesced


@dataclass(frozen=True)
class Slide:
    """A window along one axis. Result `i` reads input `i * stride + tap * dilation - before` for each of `taps`."""

    taps: int
    stride: int
    dilation: int
    before: Size
    # The input's size along this axis, or None if no tap falls outside it; and its stride in memory.
    extent: Size | None
    step: Size

    def reach(self, k: Emitter, result: Any, tap: Any) -> tuple[Any, Value | None]:
        """The offset of what is read, and whether it is inside the input (None if it always is)."""
        index = result * self.stride + tap * self.dilation - k.size(self.before)
        inside = None if self.extent is None else k.f.value(index).within(k.size(self.extent))
        return index * k.size(self.step), inside


def window_pointer(k: Emitter, start: Pointer, reaches: Sequence[tuple[Any, Value | None]], padding: Pointer) -> Value:
    """The address that a tap reads, or `padding` if it falls outside. Offsets may be vectors."""
    address: Value = start.address() + sum(offset for offset, _ in reaches) * start.dtype.itemsize
    for _, inside in reaches:
        if inside is not None:
            address = k.f.select(inside, address, padding.address())
    return address


@dataclass(frozen=True)
class Product(Kernel):
    """The store's axes are (*batch, *rows, columns).

    `left` is (*batch, *rows, depth). Its last row axes may have `slides`, which then stand in for their strides.
    `right` is (*batch, panels, taps * depth / group, tile width * group).
    A unit of work is `block` tiles by `chunk` panels.
    """

    left: View
    slides: tuple[Slide, ...]
    padding: Address | None
    right: View
    tile: Tile
    block: int
    chunk: int
    # Whether a thread keeps some panels and meets every row, or keeps some rows and meets every panel.
    keeps_panels: bool


def emit_product(kernel: Product, k: Emitter) -> None:
    f, tile, left, right, slides = k.f, kernel.tile, kernel.left, kernel.right, kernel.slides
    batch_rank = len(right.shape) - 3
    batch, row_shape, columns = left.shape[:batch_rank], left.shape[batch_rank:-1], kernel.store.view.shape[-1]
    row_strides = left.strides[batch_rank : len(left.shape) - 1 - len(slides)]
    if not slides:
        row_shape, (row_strides,) = coalesced(row_shape, [row_strides])
    (_, store_rows, _), store, _ = regroup([batch_rank, len(left.shape) - 1 - batch_rank, 1], kernel.store)
    store_batch = store.view.shape[: -len(store_rows) - 1]
    window = tuple(slide.taps for slide in slides)
    taps, rows, panels = product(window), product(row_shape), right.shape[-3]
    blocks, chunks = ceil_divide(rows, kernel.block * tile.rows), ceil_divide(panels, kernel.chunk)
    span = kernel.chunk * tile.width

    table = k.scratch(INT64, kernel.block * tile.rows * taps)
    results = k.scratch(tile.arithmetic.sums, tile.rows * span)
    split = RowSplit(k, k.size(rows), tile)
    tiles = Tiles(k, tile, split.heights, columns)
    listed = f.variable(-1)
    height = min(rows, kernel.block * tile.rows) if isinstance(rows, int) else kernel.block * tile.rows
    cost = max(height, 3) * kernel.chunk * tile.vectors * (right.shape[-2] // 2 + formula_cost(store.epilogue))
    grid = (product(batch), chunks, blocks) if kernel.keeps_panels else (product(batch), blocks, chunks)
    with k.each_unit(grid, cost) as (item, *pair):
        chunk, block = pair if kernel.keeps_panels else pair[::-1]
        position = k.unflatten(item, batch)
        first, end = (n * split.count // k.size(blocks) for n in (block, block + 1))
        top = split.start(first)
        with f.when(listed.value.differs(key := item * k.size(blocks) + block)):
            listed.value = key
            start = k.at(left, position)
            with f.loop(top, split.start(end)) as row:
                place = k.unflatten(row, row_shape)
                corner, entries = start + k.offset(place, row_strides), table + (row - top) * taps
                _list_taps(k, kernel, corner, place[len(row_strides) :], entries, [])

        first_panel = chunk * kernel.chunk
        even = isinstance(panels, int) and panels % kernel.chunk == 0
        count = kernel.chunk if even else f.least(kernel.chunk, k.size(panels) - first_panel)
        # While these panels are used the next ones are fetched, each tile asking for its part of them.
        sharing, turn = (split.count, 0) if kernel.keeps_panels else (end - first, first)
        pace = f.least((UNROLL * k.size(right.shape[-1]) * right.dtype.itemsize + sharing - 1) // sharing, 64)
        with f.loop(first, end) as number:
            row, tall = split.start(number), split.height(number)
            with f.loop(0, count) as index:
                panel = k.at(right, [*position, first_panel + index])
                ahead = (panel + kernel.chunk * k.size(right.strides[-3])).of(UINT8)
                tiles.multiply(
                    tall,
                    table + (row - top) * taps,
                    k.size(left.shape[-1] // tile.arithmetic.group),
                    panel,
                    results + index * tile.width,
                    span,
                    number=first_panel + index,
                    taps=k.size(taps),
                    panel_step=k.size(right.strides[-2]),
                    ahead=(ahead + (number - turn) * pace * (k.size(right.shape[-2]) // UNROLL), pace),
                )

            def finish(width: Any, row: Any = row, tall: Any = tall) -> None:
                with f.loop(0, tall) as offset:
                    place = [*k.unflatten(item, store_batch), *k.unflatten(row + offset, store_rows)]
                    Writer(k, store, place).copy(results + offset * span, chunk * span, width, unroll=2)

            each_width(k, chunk, span, columns, finish)


def each_width(k: Emitter, chunk: Any, span: int, columns: Size, finish: Any) -> None:
    """Call `finish(width)` for this chunk of columns, with the width as a constant wherever it can be."""
    f = k.f
    if not isinstance(columns, int):
        finish(f.least(span, k.size(columns) - chunk * span))
    elif columns <= span or columns % span == 0:
        finish(min(span, columns))
    else:
        with f.when(chunk < columns // span):
            finish(span)
        with f.when(chunk >= columns // span):
            finish(columns % span)


def _list_taps(
    k: Emitter, kernel: Product, corner: Pointer, place: Sequence[Any], entries: Pointer, reaches: list[Any]
) -> None:
    slides = kernel.slides[len(reaches) :]
    if not slides:
        entries[0] = window_pointer(k, corner, reaches, k.pointer(kernel.padding) if kernel.padding else corner)
        return
    with k.f.loop(0, slides[0].taps) as tap:
        inner = entries + tap * math.prod(slide.taps for slide in slides[1:])
        _list_taps(k, kernel, corner, place, inner, [*reaches, slides[0].reach(k, place[len(reaches)], tap)])
