"""Blocked GEMM, C[M, N] = A[M, K] @ B[K, N]. It also runs dense and grouped convolutions, as indirect GEMM.

M is `rows`, N is `columns` and K is `depth`. For a convolution, M is the output pixels, N the filters, and K the
window's taps times the input channels. A is never packed: a table holds a pointer for each row and tap. B is packed
into panels of K x NR. The micro-kernel computes one tile of MR x NR (`tile.rows` x `tile.width`).

    for each block of MC rows and chunk of NC columns (parallel):
        fill the table of row pointers, unless this thread just did
        for each piece of KC along K:
            for each tile of MR rows:
                for each panel of NR columns: micro-kernel
                after the last piece: epilogue and store
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.microkernel import (
    MicroKernelTable,
    MicroTile,
    PaddedSplit,
    RowSplit,
    widening_function,
)
from ferrule.backends.cpu.kernels.gemm.saturation import ExtraSteps
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.codegen.loops import each_width, regroup
from ferrule.codegen.slots import THREADS
from ferrule.codegen.windows import tap_offset, window_pointer
from ferrule.ir import Size
from ferrule.ir.sizes import Expression, ceil_divide, if_zero, larger, product, smaller
from ferrule.ir.types import BFLOAT16, FLOAT32, INT64
from ferrule.llvm.builder import Pointer, Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import Address, View, coalesced
from ferrule.lower.windows import WindowAxis

# With fewer rows than this, a GEMM takes as long as its weights take to arrive.
ROWS_TO_HIDE_MEMORY = 16
# Blocking is chosen for this many threads, each of which should get this many units.
USUAL_THREADS, UNITS_A_THREAD = 2, 8
FEW_UNITS = 24


@dataclass(frozen=True)
class Blocking:
    """Cache blocking: MC is `block` tiles, NC is `chunk` panels, and KC is `taps` taps of `steps` steps."""

    block: int
    chunk: int
    # Whether a thread keeps some panels and meets every row, or keeps some rows and meets every panel.
    keeps_panels: bool
    # The most taps in a piece, and the most steps of one tap (None for all of them).
    taps: int
    steps: int | None
    # If the rows are open: the heights below MR that a last tile has micro-kernels for.
    short_heights: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gemm(Kernel):
    """The store's axes are (*batch, *rows, columns).

    `left` is (*batch, *rows, depth). Its last row axes may have `slides`, which then stand in for their strides.
    `right` is (*batch, panels, steps of all taps, a panel's step). A tile with no `panel_step` reads it unpacked.
    """

    label = "Gemm"

    left: View
    slides: tuple[WindowAxis, ...]
    padding: Address | None
    right: View
    tile: MicroTile
    blocking: Blocking
    extra: ExtraSteps | None = None
    # Its name in tuning files.
    key: str = ""
    # A truth for each row. A tile of which none is true gets sums of zero.
    live: Address | None = None

    @property
    def description(self) -> str:
        if self.live is not None:
            return f"{replace(self, live=None).description} on live rows"
        bits, dtype = self.tile.arithmetic.bits, self.right.dtype
        if self.left.dtype == BFLOAT16:
            return f"{self.label} half"
        if bits and self.left.dtype != FLOAT32:
            return f"{self.label} {bits}-bit by int8"
        return self.label + (f" {bits}-bit" if bits else "" if dtype == FLOAT32 else f" {dtype.name}")

    @property
    def operations(self) -> Size:
        types = self.tile.arithmetic
        return 2 * self.right.shape[-2] * (types.block or types.group) * product(self.store.view.shape)


class GemmIndexer:
    """Maps a flat row number to the addresses of that row in A, one for each tap, and to its place in C."""

    def __init__(self, kernel: Gemm, emitter: CpuEmitter) -> None:
        self.kernel, self.emitter = kernel, emitter
        left, rank = kernel.left, len(kernel.right.shape) - 3
        self.batch, self.row_shape = left.shape[:rank], left.shape[rank:-1]
        self.row_strides = left.strides[rank : len(left.shape) - 1 - len(kernel.slides)]
        if not kernel.slides:
            self.row_shape, (self.row_strides,) = coalesced(self.row_shape, [self.row_strides])
        (self.store_batch, self.store_rows, _), self.store, _ = regroup(
            [rank, len(left.shape) - 1 - rank, 1], kernel.store
        )
        self.rows, self.taps = product(self.row_shape), math.prod(slide.taps for slide in kernel.slides)

    def each_tap(self, position: Sequence[Any], row: Any, use: Callable[[Any, Value], None]) -> None:
        """Call `use(tap, address)` for what each tap of one row reads."""
        emitter, slides = self.emitter, self.kernel.slides
        place = emitter.unflatten(row, self.row_shape)
        corner = emitter.at(self.kernel.left, position) + emitter.offset(place, self.row_strides)
        with ExitStack() as loops:
            reaches, number = [], 0
            for slide, result in zip(slides, place[len(self.row_strides) :], strict=True):
                tap = loops.enter_context(emitter.builder.loop(0, slide.taps))
                reaches.append(tap_offset(emitter, slide, result, tap))
                number = tap + number * slide.taps
            outside = emitter.pointer(self.kernel.padding) if self.kernel.padding else corner
            use(number, window_pointer(emitter, corner, reaches, outside))

    def writer(self, item: Any, row: Any) -> EpilogueWriter:
        emitter = self.emitter
        return EpilogueWriter(
            emitter, self.store, [*emitter.unflatten(item, self.store_batch), *emitter.unflatten(row, self.store_rows)]
        )

    def finish(self, item: Any, row: Any, height: Any, results: Pointer, chunk: Any, span: int) -> None:
        """Pass `height` rows of results, `span` apart, through the epilogue."""

        def copy(width: Any) -> None:
            with self.emitter.builder.loop(0, height) as offset:
                self.writer(item, row + offset).copy(results + offset * span, chunk * span, width, unroll=2)

        each_width(self.emitter, chunk, span, self.store.view.shape[-1], copy)


def emit_gemm(kernel: Gemm, emitter: CpuEmitter) -> None:
    builder, tile, right, plan = emitter.builder, kernel.tile, kernel.right, kernel.blocking
    sides = GemmIndexer(kernel, emitter)
    rows, taps, panels, columns = sides.rows, sides.taps, right.shape[-3], kernel.store.view.shape[-1]
    most, span, group = plan.block * tile.rows, plan.chunk * tile.width, tile.arithmetic.group
    blocks, chunks, depth = ceil_divide(rows, most), ceil_divide(panels, plan.chunk), kernel.left.shape[-1] // group
    # More threads than the blocking was chosen for get more blocks, down to two tiles in each.
    wanted = ceil_divide(UNITS_A_THREAD * THREADS, larger(product(sides.batch) * chunks, 1))
    blocks = larger(blocks, smaller(if_zero(larger(THREADS - USUAL_THREADS, 0), 0, wanted), rows // (2 * tile.rows)))
    if isinstance(shares := product(sides.batch) * chunks, int) and shares % USUAL_THREADS and shares < FEW_UNITS:
        # One thread would wait while the other finished an odd unit.
        blocks = blocks + blocks % USUAL_THREADS * smaller(rows // (4 * tile.rows), 1)
    pieces = (ceil_divide(taps, plan.taps), ceil_divide(depth, plan.steps) if plan.steps else 1)
    is_whole = pieces == (1, 1)

    table = emitter.scratch(INT64, most * taps + tile.rows)
    results = emitter.scratch(tile.arithmetic.sums, (tile.rows if is_whole else most) * span)
    split, listed = _row_split(kernel, emitter, rows), builder.variable(-1)
    panel_tiles = _PanelTiles(emitter, tile, split, columns, plan.chunk, plan.taps * (plan.steps or depth))
    height = min(rows, most) if isinstance(rows, int) else most
    work = right.shape[-2] * (tile.arithmetic.block or 1) // 2 + formula_cost(kernel.store.epilogue)
    grid = (product(sides.batch), *((chunks, blocks) if plan.keeps_panels else (blocks, chunks)))
    with emitter.each_unit(grid, max(height, ROWS_TO_HIDE_MEMORY) * plan.chunk * tile.vectors * work) as (item, *pair):
        chunk, block = pair if plan.keeps_panels else pair[::-1]
        position = emitter.unflatten(item, sides.batch)
        first, end = (n * split.count // emitter.size(blocks) for n in (block, block + 1))
        top, first_panel = split.start(first), chunk * plan.chunk
        with builder.when(listed.value.differs(key := item * emitter.size(blocks) + block)):
            listed.value = key
            with builder.loop(top, split.start(end)) as row:
                read = builder.least(row, emitter.size(rows) - 1) if isinstance(split, PaddedSplit) else row
                sides.each_tap(position, read, lambda tap, address: (table + (tap * most + row - top)).store(address))

        even = isinstance(panels, int) and panels % plan.chunk == 0
        count = plan.chunk if even else builder.least(plan.chunk, emitter.size(panels) - first_panel)
        last_piece = builder.greatest(emitter.size(product(pieces)), 1) - 1
        with builder.loop(0, last_piece + 1) as piece:
            tap, step = (0, piece) if taps == 1 else emitter.unflatten(piece, pieces)
            tap, step = tap * plan.taps, step * (plan.steps or 0)
            tap_count = plan.taps if taps % plan.taps == 0 else builder.least(plan.taps, taps - tap)
            steps = builder.least(plan.steps, emitter.size(depth) - step) if plan.steps else emitter.size(depth)
            start = emitter.at(right, [*position, first_panel, tap * emitter.size(depth) + step])
            stride = emitter.size(right.strides[-3])
            length = tap_count * steps * emitter.size(right.shape[-1])
            panel_tiles.prepare(start, stride, count, tap_count * steps)
            with builder.loop(first, end) as number:
                row, tall = split.start(number), split.height(number)
                sums = results if is_whole else results + (row - top) * span
                is_live = 1 if kernel.live is None else _has_live_row(emitter, kernel.live, row, tall)
                with builder.loop(0, count) as index:
                    # While these panels are used the next ones are fetched, each tile asking for its part of them.
                    following = start + (index + plan.chunk) * stride if is_whole else start + length
                    turn = (number, split.count) if is_whole and plan.keeps_panels else (number - first, end - first)
                    if is_whole and not (isinstance(rows, int) and rows <= tile.rows):
                        with builder.loop(0, tall) as offset:
                            sides.writer(item, row + offset).fetch((first_panel + index) * tile.width, tile.width)
                    for tiles, panel, parts in panel_tiles.choices(start, stride, index):
                        size, taken = length * right.dtype.itemsize, tap_count * steps * parts
                        tiles.multiply(
                            tall,
                            table + (tap * most + row - top),
                            steps * parts * is_live,
                            panel,
                            sums + index * tile.width,
                            span,
                            number=first_panel + index,
                            adds=piece,
                            taps=(tap_count, most),
                            skip=step * tile.row_step,
                            panel_step=emitter.size(right.strides[-2]) if tile.panel_step is None else 0,
                            ahead=tiles.fetch_share(following, size, taken, *turn),
                        )
                with builder.when(builder.value(piece).equals(last_piece)):
                    if kernel.extra is not None:
                        listed_rows = table + (row - top)
                        _add_extra_steps(kernel, panel_tiles.direct, listed_rows, tall, first_panel, count, sums)
                    sides.finish(item, row, tall, sums, chunk, span)


def _has_live_row(emitter: CpuEmitter, live: Address, first: Any, count: Any) -> Value:
    builder, found = emitter.builder, emitter.builder.variable(0)
    with builder.loop(first, first + count) as row:
        found.value |= emitter.pointer(live)[row].to(INT64)
    return found.value


def _add_extra_steps(
    kernel: Gemm, tiles: MicroKernelTable, rows: Pointer, tall: Any, first_panel: Any, count: Any, sums: Pointer
) -> None:
    """Each is a tap of one step to the micro-kernel. `rows` is the tile's part of the table of row pointers."""
    assert kernel.extra is not None
    emitter, tile, plan, extra = tiles.emitter, kernel.tile, kernel.blocking, kernel.extra
    builder, depth = emitter.builder, emitter.size(kernel.left.shape[-1] // tile.arithmetic.group)
    table = emitter.scratch(INT64, (kernel.right.shape[-2] + 1) * 8)
    with builder.loop(0, count) as index:
        number = first_panel + index
        first, end = (emitter.pointer(extra.firsts)[number + n] for n in (0, 1))
        with builder.loop(first, end) as entry:
            step = emitter.pointer(extra.steps)[entry]
            pointers = (rows + step // depth * (plan.block * tile.rows)).load(tile.rows)
            table[(entry - first) * 8] = pointers + step % depth * tile.row_step
        with builder.when(end > first):
            panel, results = emitter.pointer(extra.weights) + first * tile.panel_step, sums + index * tile.width
            span = plan.chunk * tile.width
            tiles.multiply(tall, table, 1, panel, results, span, number=number, adds=1, taps=(end - first, 8))


def _row_split(kernel: Gemm, emitter: CpuEmitter, rows: Size) -> RowSplit:
    """Each height costs a micro-kernel to compile, so an open count of rows gets only those that it may well need."""
    count, tile = emitter.size(rows), kernel.tile
    factor = math.gcd(*(coefficient for _, coefficient in rows.terms)) if isinstance(rows, Expression) else 1
    if isinstance(rows, int) or factor >= 4 * tile.rows:
        return RowSplit(emitter, count, tile, factor)
    return PaddedSplit(emitter, count, tile, kernel.blocking.short_heights)


class _PanelTiles:
    """Narrowed panels are widened in registers for a few rows, and once into scratch memory for more."""

    def __init__(
        self, emitter: CpuEmitter, tile: MicroTile, split: RowSplit, columns: Size, chunk: int, steps: Size
    ) -> None:
        self.emitter, self.tile = emitter, tile
        self.widens: Any = tile.arithmetic.is_narrowed and split.count > (1 if tile.arithmetic.block else 2)
        if self.widens is not True:
            self.direct = MicroKernelTable(emitter, tile, split.heights, columns)
        if self.widens is not False:
            self.wide = MicroKernelTable(emitter, tile.widened, split.heights, columns)
            self.widen = emitter.functions([widening_function(tile, emitter.target)])[0]
            self.size = steps * tile.arithmetic.group * tile.width
            self.panels = emitter.scratch(FLOAT32, chunk * self.size)

    def prepare(self, start: Pointer, stride: Any, count: Any, steps: Any) -> None:
        builder = self.emitter.builder
        if self.widens is not False:
            with builder.when(self.widens), builder.loop(0, count) as index:
                builder.call_address(
                    self.widen, start + index * stride, steps, self.panels + index * self.emitter.size(self.size)
                )

    def choices(self, start: Pointer, stride: Any, index: Any) -> Iterator[tuple[MicroKernelTable, Pointer, int]]:
        """Tiles, their panel and their steps to one stored step. What is built for each runs only if it applies."""
        builder = self.emitter.builder
        if self.widens is not True:
            with builder.when(self.widens is False or ~self.widens):
                yield self.direct, start + index * stride, 1
        if self.widens is not False:
            with builder.when(self.widens):
                yield self.wide, self.panels + index * self.emitter.size(self.size), self.tile.arithmetic.group
