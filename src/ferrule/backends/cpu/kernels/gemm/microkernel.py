"""The GEMM micro-kernel: MR rows of A times one K x NR panel of B, with all MR x NR sums in registers.

    for each tap:
        load MR row pointers from the table
        for each step along K (unrolled):
            load NR columns of the panel; broadcast an element of each row; multiply and add
    store the sums, or add them to those already there

It is a function of its own, compiled once and called by GEMM, convolution and attention. Since rows arrive as pointers,
the same code reads a matrix, the pixels under a window, or zeros for padding. A step is one element of K, or the few
that a dot-product instruction takes together (`GemmTypes.group`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.gemm.integer_blocks import multiply_block
from ferrule.backends.cpu.kernels.gemm.types import GemmTypes
from ferrule.codegen.formulas import CACHE_LINE
from ferrule.codegen.scalar import memory_type
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, hint
from ferrule.ir.types import FLOAT32, INT8, INT64, UINT8
from ferrule.llvm.builder import Builder, Index, Pointer, Value
from ferrule.llvm.target import Target

UNROLL = 4
# Independent sums that keep two multiply-add units busy through their latency.
SUMS_IN_FLIGHT = 8
MOST_FETCHES = 4
# How far ahead, in bytes, a tile too short to hide memory's latency prefetches its panel.
STREAM_DISTANCE = 2048


@dataclass(frozen=True)
class MicroTile:
    """The shape of a micro-kernel: MR is `rows`, and NR is `width`, which is `vectors` registers of `lanes`."""

    arithmetic: GemmTypes
    rows: int
    vectors: int
    lanes: int
    # Elements between one step of the depth and the next: in a row, and in the panel (None if given at run time).
    row_step: int = 1
    panel_step: int | None = None
    # Cache lines that it prefetches in each `unroll` steps.
    fetches: int = 0
    # Panels are padded with zeros to a multiple of this many steps.
    step_multiple: int = 1
    # Whether it runs in the matrix registers of AMX, and not in vector registers.
    is_amx: bool = False

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def unroll(self) -> int:
        return 1 if self.arithmetic.block else UNROLL

    @property
    def widened(self) -> MicroTile:
        """The tile that multiplies this one's panels once they are float32."""
        return replace(self, arithmetic=GemmTypes.plain(FLOAT32), row_step=1, panel_step=self.width)

    def fetching(self) -> MicroTile:
        """With enough prefetches to bring in one panel while it reads another. Tiles that share it slow their pace."""
        assert self.panel_step is not None
        lines = self.unroll * self.panel_step * self.arithmetic.panels.itemsize / CACHE_LINE
        return replace(self, fetches=min(math.ceil(lines), MOST_FETCHES))


def _shapes(target: Target, arithmetic: GemmTypes) -> list[tuple[int, int]]:
    """Rows and vectors that fit the registers, the best first."""
    if arithmetic.block and arithmetic.rows == INT8:  # Each sum has an integer and a float.
        return [(6, 2), (8, 1)] if target.registers >= 32 else [(5, 1)]
    if arithmetic.pairs_rows:
        return [(4, 4), (4, 3), (6, 2), (8, 1)]
    if target.multiplies_by_lane:  # Each row holds a register of its next steps.
        return [(5, 4), (6, 3), (8, 2), (8, 1)]
    if target.registers >= 32:
        return [(6, 4), (8, 3), (8, 2), (8, 1)]
    if arithmetic.saturates:  # A register of ones, too.
        return [(5, 2), (8, 1)]
    # Dot products need a register of their own, which 4 by 3 does not leave.
    return [(6, 2), (8, 1)] if arithmetic.group > 1 else [(6, 2), (4, 3), (8, 1)]


def choose_tile(target: Target, arithmetic: GemmTypes, columns: Size, most_vectors: int = 4) -> MicroTile:
    """The shape that wastes least on this many columns."""
    lanes = target.lanes(arithmetic.sums.itemsize)
    shapes = [(rows, vectors) for rows, vectors in _shapes(target, arithmetic) if vectors <= most_vectors]

    def cycles(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        whole, rest = divmod(ceil_divide(hint(columns), lanes), vectors)
        # A step is bound by its multiply-adds or by its loads.
        return sum(n * max(rows * v, rows + v + 1) for n, v in ((whole, vectors), (rest > 0, rest))) / rows

    rows, vectors = min(shapes, key=cycles) if isinstance(columns, int) else shapes[0]
    return MicroTile(arithmetic, rows, vectors, lanes, arithmetic.group, vectors * lanes * arithmetic.column_step)


def _row_readers(tile: MicroTile, rows: list[Pointer], count: int) -> Iterator[Callable[[Any], Iterable[Value]]]:
    """For each of `count` steps, a function from an offset within the step to the rows' factors."""
    arithmetic, target = tile.arithmetic, rows[0].builder.target
    together = min(count, 2 if arithmetic.pairs_rows else tile.lanes)
    is_dense = tile.row_step == arithmetic.group and not arithmetic.block
    if not arithmetic.pairs_rows and not (target.multiplies_by_lane and is_dense and together > 1):
        for index in range(count):
            places = [row + index * tile.row_step for row in rows]
            yield partial(_read_rows, tile, places)
        return
    for first in range(0, count, together):
        steps = [arithmetic.load_steps(row + first * tile.row_step, together) for row in rows]
        for lane in range(together):
            if arithmetic.pairs_rows:  # An odd last row is paired with itself.
                pairs = zip(steps[::2], [*steps[1::2], steps[-1]], strict=False)
                factors = [a.builder.vector([a.lane(lane), b.lane(lane)]) for a, b in pairs]
            else:
                factors = [step.pick([lane] * tile.lanes) for step in steps]
            yield partial(lambda known, _: known, factors)


def _read_rows(tile: MicroTile, places: list[Pointer], offset: Any) -> Iterator[Value]:
    return (tile.arithmetic.load_row(place + offset, tile.lanes) for place in places)


@cache
def emit_microkernel(tile: MicroTile, width: int, target: Target) -> str:
    """The first `tile.vectors` of a panel that is `width` wide. `MicroKernelTable.multiply` describes the arguments."""
    builder, arithmetic = Builder(target, 12), tile.arithmetic
    table, depth, first, results, stride, adds, taps, pitch, skip, given_step, first_ahead, pace = builder.arguments
    step, unroll = tile.panel_step or given_step, tile.unroll
    copies = min(ceil_divide(SUMS_IN_FLIGHT, tile.rows * tile.vectors), UNROLL if arithmetic.rows != INT8 else unroll)
    zero = builder.constant(0, arithmetic.sums, tile.lanes)
    # A register of sums is part of one row, or two columns of two rows.
    tall, wide = (ceil_divide(tile.rows, 2), 2 * tile.vectors) if arithmetic.pairs_rows else (tile.rows, tile.vectors)
    sums = [[[builder.variable(zero) for _ in range(wide)] for _ in range(tall)] for _ in range(copies)]
    panel, ahead, turns = builder.variable(first), builder.variable(first_ahead), itertools.cycle(sums)

    def accumulate(factors: Callable[[Any], Iterable[Value]], offset: Any, columns: list[Value]) -> None:
        for value, totals in zip(factors(offset), next(turns), strict=True):
            for total, column in zip(totals, columns, strict=True):
                total.value = arithmetic.multiply_add(value, column, total.value)

    def take_steps(rows: list[Pointer], start: Any, count: int, fetches: int) -> None:
        columns = builder.pointer(panel.value, memory_type(arithmetic.panels))
        readers = _row_readers(tile, [row + start * tile.row_step for row in rows], count)
        for index, factors in enumerate(readers):
            for _ in range(index, fetches, count):
                builder.pointer(ahead.value, UINT8).prefetch(locality=2)
                ahead.value += pace
            if arithmetic.block and arithmetic.rows == INT8:
                multiply_block(arithmetic, [row + start * tile.row_step for row in rows], columns, width, next(turns))
            else:
                use = partial(accumulate, factors)
                arithmetic.read_step(columns + index * step, width, tile.lanes, tile.vectors, use)
        panel.value = (columns + count * step).address()

    with builder.loop(0, taps) as tap:
        entries = builder.pointer(table, INT64) + tap * pitch
        rows = [builder.pointer(entries[row], memory_type(arithmetic.rows)) + skip for row in range(tile.rows)]
        streams = tile.rows <= 2 and tile.panel_step is not None
        with builder.loop(0, whole := depth & -unroll, unroll) as start:
            if streams:
                for line in range(0, unroll * (tile.panel_step or 0) * arithmetic.panels.itemsize, CACHE_LINE):
                    (builder.pointer(panel.value, UINT8) + (STREAM_DISTANCE + line)).prefetch()
            take_steps(rows, start, unroll, 0 if streams else tile.fetches)
        if unroll > 1:
            with builder.loop(whole, depth) as start:
                take_steps(rows, start, 1, 0)

    for copy, row, j in itertools.product(sums[1:], range(tall), range(wide)):
        sums[0][row][j].value += copy[row][j].value
    places = {}
    for row, j in itertools.product(range(tile.rows), range(tile.vectors)):
        if arithmetic.pairs_rows:
            left, right = (total.value for total in sums[0][row // 2][2 * j : 2 * j + 2])
            total = builder.variable(left.pick([2 * (row % 2) + lane for lane in (0, 1, 4, 5)], right))
        else:
            total = sums[0][row][j]
        places[total] = builder.pointer(results, arithmetic.sums) + row * stride + j * tile.lanes
    with builder.when(adds.differs(0)):
        for total, place in places.items():
            total.value += place.load(tile.lanes)
    for total, place in places.items():
        place.store(total.value)
    return builder.text()


@cache
def widening_function(tile: MicroTile, target: Target) -> str:
    """`main(panel, steps, destination)` writes out part of a narrowed panel in float32."""
    builder, arithmetic = Builder(target, 3), tile.arithmetic
    panel = builder.pointer(builder.arguments[0], memory_type(arithmetic.panels))
    destination = builder.pointer(builder.arguments[2], FLOAT32)
    with builder.loop(0, builder.arguments[1]) as step:

        def write(offset: Any, columns: list[Value]) -> None:
            for j, column in enumerate(columns):
                (destination + (step * arithmetic.group + offset) * tile.width)[j * tile.lanes] = column

        arithmetic.read_step(panel + step * tile.panel_step, tile.width, tile.lanes, tile.vectors, write)
    return builder.text()


class RowSplit:
    """Rows cut into tiles of nearly equal height, so that no tile is left with one or two."""

    def __init__(self, emitter: CpuEmitter, rows: Any, tile: MicroTile, least: int = 1) -> None:
        """An open count of rows is 0, or else `least` or more."""
        self.builder = emitter.builder
        self.count = (rows + (tile.rows - 1)) // tile.rows
        self.short, self.taller = rows // self.count, rows % self.count
        if isinstance(rows, int):
            self.heights = {self.short, self.short + (self.taller > 0)}
        else:
            shortest = min(count // ceil_divide(count, tile.rows) for count in range(least, least + tile.rows))
            self.heights = set(range(shortest, tile.rows + 1))

    def start(self, number: Any) -> Any:
        return number * self.short + (0 if _is_zero(self.taller) else self.builder.least(number, self.taller))

    def tile_of(self, row: Value) -> Value:
        return self.builder.greatest(row // (self.short + 1), self.builder.greatest(row - self.taller, 0) // self.short)

    def height(self, number: Any) -> Any:
        if _is_zero(self.taller):
            return self.short
        taller = number < self.taller
        return self.short + (taller.to(INT64) if isinstance(taller, Value) else int(taller))


class PaddedSplit(RowSplit):
    """Whole tiles, and a last one that a taller micro-kernel may compute. So few heights have to be compiled.

    The caller lists valid pointers, and leaves room for results, up to the end of the last tile.
    """

    def __init__(self, emitter: CpuEmitter, rows: Any, tile: MicroTile, shorter: Iterable[int]) -> None:
        self.builder, self.rows, self.tall = emitter.builder, rows, tile.rows
        self.count = (rows + (tile.rows - 1)) // tile.rows
        self.heights = {*(height for height in shorter if height < tile.rows), tile.rows}

    def start(self, number: Any) -> Any:
        return number * self.tall

    def height(self, number: Any) -> Any:
        return self.builder.least(self.rows - number * self.tall, self.tall)


def _is_zero(index: Index) -> bool:
    return isinstance(index, int) and index == 0


class MicroKernelTable:
    """The micro-kernels that one kernel calls: one for each MR that it meets, at full NR and at the last panel's."""

    def __init__(self, emitter: CpuEmitter, tile: MicroTile, heights: set[int], columns: Size | None = None) -> None:
        self.emitter, self.tile = emitter, tile
        last = ceil_divide(columns % tile.width, tile.lanes) if isinstance(columns, int) else 0
        self.narrow_from = columns // tile.width if isinstance(columns, int) and last not in (0, tile.vectors) else None
        widths = [tile.vectors if self.narrow_from != 0 else 0, last if self.narrow_from is not None else 0]
        used = [min((each for each in heights if each >= rows), default=0) for rows in range(1, tile.rows + 1)]
        shapes = [(rows, vectors) for vectors in widths for rows in used]
        self.table = emitter.functions(
            [
                emit_microkernel(replace(tile, rows=r, vectors=v), tile.width, emitter.target) if r and v else None
                for r, v in shapes
            ]
        )

    def multiply(
        self,
        height: Any,
        rows: Pointer,
        depth: Index,
        panel: Pointer,
        results: Pointer,
        stride: Index,
        *,
        number: Any = 0,
        adds: Index = 0,
        taps: tuple[Index, Index] = (1, 0),
        skip: Index = 0,
        panel_step: Index = 0,
        ahead: tuple[Pointer, Index] | None = None,
    ) -> None:
        """Store the products of `height` rows and the panel `number` at `results`, or add them there if `adds`.

        `taps` is a count and a pitch: `rows[tap * pitch + row]` points, `skip` elements early, to `depth` steps. The
        panel runs on through all taps. `ahead` is memory to fetch meanwhile, and the bytes from one fetch to the next.
        """
        builder, entry = self.emitter.builder, height - 1
        if self.narrow_from is not None:
            entry = entry + builder.select(builder.value(number) >= self.narrow_from, self.tile.rows, 0)
        rest = (adds, *taps, skip, panel_step, *(ahead or (panel, 0)))
        builder.call_address(self.table[entry], rows, depth, panel, results, stride, *rest)

    def fetch_share(self, start: Pointer, size: Any, steps: Any, turn: Any, turns: Any) -> tuple[Pointer, Index]:
        """The `ahead` of one of `turns` tiles that take `steps` steps each, and together fetch `size` bytes."""
        builder = self.emitter.builder
        fetches = builder.greatest(steps // self.tile.unroll * self.tile.fetches, 1)
        pace = builder.least((size + fetches * turns - 1) // (fetches * turns), CACHE_LINE)
        return start.of(UINT8) + turn * pace * fetches, pace
