"""The register tile: a few rows times one panel of columns, with every sum in a register.

It is a function of its own, compiled once and called by every product, convolution and attention. Rows arrive as a
table of pointers, so the same code reads a matrix, the pixels under a window, or zeros for padding.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ferrule.backends.cpu.emitter import Emitter
from ferrule.backends.cpu.kernels.dot import Arithmetic
from ferrule.backends.cpu.scalar import memory_type
from ferrule.ir import Size
from ferrule.ir.sizes import ceil_divide, example
from ferrule.ir.types import INT64
from ferrule.llvm.builder import UINT8, Builder, Index, Pointer, Value
from ferrule.llvm.target import Target

UNROLL = 4
# Independent sums that keep two multiply-add units busy through their latency.
SUMS_IN_FLIGHT = 8
# How far ahead, in bytes, a tile too short to hide memory's latency asks for its own panel.
STREAM_DISTANCE = 2048


@dataclass(frozen=True)
class Tile:
    arithmetic: Arithmetic
    rows: int
    vectors: int
    lanes: int
    # Elements between one step of the depth and the next: in a row, and in the panel (None if given at run time).
    row_step: int = 1
    panel_step: int | None = None

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def with_panel_step(self, step: int | None) -> Tile:
        return replace(self, panel_step=step)


def choose_tile(target: Target, arithmetic: Arithmetic, columns: Size) -> Tile:
    """The shape that wastes least on this many columns."""
    lanes = target.lanes(arithmetic.sums.itemsize)
    shapes = [(6, 4), (8, 3), (8, 2), (8, 1)] if target.registers >= 32 else [(6, 2), (4, 3), (8, 1)]

    if arithmetic.group > 1 and target.registers < 32:
        shapes.remove((4, 3))  # It leaves no register for the products.

    def cycles(shape: tuple[int, int]) -> float:
        rows, vectors = shape
        whole, rest = divmod(ceil_divide(example(columns), lanes), vectors)
        # A step is bound by its multiply-adds or by its loads.
        return sum(n * max(rows * v, rows + v + 1) for n, v in ((whole, vectors), (rest > 0, rest))) / rows

    rows, vectors = min(shapes, key=cycles) if isinstance(columns, int) else shapes[0]
    return Tile(arithmetic, rows, vectors, lanes, arithmetic.group, vectors * lanes * arithmetic.group)


@cache
def tile_function(tile: Tile, target: Target) -> str:
    """`main(rows, taps, depth, panel, panel step, results, results' stride, ahead, ahead's step)`.

    `rows[row * taps + tap]` points to `depth` groups. The panel runs on through all taps. Meanwhile the memory at
    `ahead` is fetched, a step of bytes for every `UNROLL` of depth.
    """
    f, arithmetic = Builder(target, 9), tile.arithmetic
    table, taps, depth = f.pointer(f.arguments[0], INT64), f.arguments[1], f.arguments[2]
    step = tile.panel_step or f.arguments[4]
    copies = min(ceil_divide(SUMS_IN_FLIGHT, tile.rows * tile.vectors), UNROLL)
    zero = f.constant(0, arithmetic.sums, tile.lanes)
    sums = [[[f.variable(zero) for _ in range(tile.vectors)] for _ in range(tile.rows)] for _ in range(copies)]
    panel, ahead = f.variable(f.arguments[3]), f.variable(f.arguments[7])

    def accumulate(rows: list[Pointer], start: Any, count: int) -> None:
        columns = f.pointer(panel.value, memory_type(arithmetic.panels))
        for index in range(count):
            places = [columns + (index * step + j * tile.lanes * arithmetic.group) for j in range(tile.vectors)]
            weights = [arithmetic.load_panel(place, tile.lanes) for place in places]
            for row, totals in zip(rows, sums[index % copies], strict=True):
                value = arithmetic.load_row(row + start * tile.row_step + index * tile.row_step, tile.lanes)
                for total, weight in zip(totals, weights, strict=True):
                    total.value = arithmetic.multiply_add(value, weight, total.value)
        panel.value = (columns + count * step).address()

    with f.loop(0, taps) as tap:
        rows = [f.pointer(table[row * taps + tap], memory_type(arithmetic.rows)) for row in range(tile.rows)]
        with f.loop(0, whole := depth & -UNROLL, UNROLL) as start:
            if tile.rows <= 2 and tile.panel_step:
                for line in range(0, UNROLL * tile.panel_step * arithmetic.panels.itemsize, 64):
                    (f.pointer(panel.value, UINT8) + (STREAM_DISTANCE + line)).prefetch()
            else:
                f.pointer(ahead.value, UINT8).prefetch(locality=2)
                ahead.value += f.arguments[8]
            accumulate(rows, start, UNROLL)
        with f.loop(whole, depth) as start:
            accumulate(rows, start, 1)
    results = f.pointer(f.arguments[5], arithmetic.sums)
    for row in range(tile.rows):
        for j in range(tile.vectors):
            parts = [copy[row][j].value for copy in sums]
            results[row * f.arguments[6] + j * tile.lanes] = sum(parts[1:], parts[0])
    return f.text()


class RowSplit:
    """Rows cut into tiles of nearly equal height, so that no tile is left with one or two."""

    def __init__(self, k: Emitter, rows: Any, tile: Tile) -> None:
        self.f = k.f
        self.count = (rows + (tile.rows - 1)) // tile.rows
        self.short, self.taller = rows // self.count, rows % self.count
        fixed = isinstance(rows, int)
        self.heights = {self.short, self.short + (self.taller > 0)} if fixed else set(range(1, tile.rows + 1))

    def start(self, number: Any) -> Any:
        return number * self.short + (0 if _is_zero(self.taller) else self.f.least(number, self.taller))

    def height(self, number: Any) -> Any:
        if _is_zero(self.taller):
            return self.short
        taller = number < self.taller
        return self.short + (taller.to(INT64) if isinstance(taller, Value) else int(taller))


def _is_zero(index: Index) -> bool:
    return isinstance(index, int) and index == 0


class Tiles:
    """The tile functions that one kernel calls: each height that it meets, at full width and at the last panel's."""

    def __init__(self, k: Emitter, tile: Tile, heights: set[int], columns: Size | None = None) -> None:
        self.k, self.tile = k, tile
        last = ceil_divide(columns % tile.width, tile.lanes) if isinstance(columns, int) else 0
        self.narrow_from = columns // tile.width if isinstance(columns, int) and last not in (0, tile.vectors) else None
        widths = [tile.vectors if self.narrow_from != 0 else 0, last if self.narrow_from is not None else 0]
        shapes = [(rows, vectors) for vectors in widths for rows in range(1, tile.rows + 1)]
        self.table = k.functions(
            [
                tile_function(replace(tile, rows=r, vectors=v), k.target) if r in heights and v else None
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
        taps: Index = 1,
        panel_step: Index = 0,
        ahead: tuple[Pointer, Index] | None = None,
    ) -> None:
        """`number` says which panel this is."""
        f, entry = self.k.f, height - 1
        if self.narrow_from is not None:
            entry = entry + f.select(f.value(number) >= self.narrow_from, self.tile.rows, 0)
        f.call_address(self.table[entry], rows, taps, depth, panel, panel_step, results, stride, *(ahead or (panel, 0)))
