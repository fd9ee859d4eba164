"""GEMM, C[M, N] = A[M, K] @ B[K, N], and convolution as implicit GEMM, where A is read through a window.

M is `rows`, N is `columns` and K is `terms`. A work-item keeps MR x NR sums (`tile.rows` x `tile.columns`) in
registers.

    SharedMemoryGemm: for each MC x NC block of C (one group):
                          for each KC of K:
                              copy KC x MC of A, transposed, and KC x NC of B to local memory
                              each work-item adds KC outer products to its sums
    RegisterGemm:     for each MR x NR tile of C (one work-item), with B packed into K x NR panels:
                          for each tap and channel: add one outer product to the sums
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.backends.gpu.kernels.depthwise import reach
from ferrule.codegen.formulas import EpilogueWriter
from ferrule.ir import DType, Shape, Size
from ferrule.ir.sizes import ceil_divide, hint, product
from ferrule.llvm.builder import Index, Pointer, Value
from ferrule.lower.steps import Kernel
from ferrule.lower.views import Address, View
from ferrule.lower.windows import WindowAxis

# Elements that a work-item reads from local memory at once. A line of the left tile is padded by as many, so that
# work-items that fill it down a column write to different banks.
RUN = 4


class Tile(NamedTuple):
    """One work-item sums MR x NR results, which is `rows` x `columns`.

    In a `SharedMemoryGemm`, `down` x `across` work-items form a group, and KC is `depth`.
    """

    rows: int
    columns: int
    down: int = 1
    across: int = 1
    depth: int = 1

    def local_bytes(self, dtype: DType) -> int:
        return self.depth * (self.rows * self.down + RUN + self.columns * self.across) * dtype.itemsize


@dataclass(frozen=True)
class Gemm(Kernel):
    """The store's axes are (*batch, *rows, columns), of which `batch` many come first.

    `left` is (*batch, *rows, depth), except that `slides` move along the last of the rows' axes, in place of their
    strides. The terms of a sum are all taps, each with the whole depth.
    """

    batch: int
    left: View
    slides: tuple[WindowAxis, ...]
    right: View
    sums: DType
    tile: tuple[int, ...]
    # Its key in tuning files.
    key: str

    @property
    def rows(self) -> Shape:
        return self.store.view.shape[self.batch : -1]

    @property
    def terms(self) -> Size:
        return product(slide.taps for slide in self.slides) * self.left.shape[-1]

    def row_start(self, emitter: GpuEmitter, batch: list[Any], row: Index) -> tuple[Pointer, list[Any]]:
        """Where a row is read from, and its place along the slides. Rows past the end repeat the last."""
        position = [
            *batch,
            *emitter.unflatten(emitter.builder.least(row, emitter.size(product(self.rows)) - 1), self.rows),
        ]
        fixed = len(position) - len(self.slides)
        return emitter.at(self.left, position[:fixed]), position[fixed:]

    @property
    def operations(self) -> Size:
        return 2 * self.terms * product(self.store.view.shape)


@dataclass(frozen=True)
class SharedMemoryGemm(Gemm):
    """For GPUs. `right` is (*batch, terms, columns), and `zero` is taken off each element of `left`."""

    label = "SharedMemoryGemm"

    zero: Address | None


@dataclass(frozen=True)
class RegisterGemm(Gemm):
    """For processors. `right` is (*batch, panels, terms, tile's columns). Taps in the padding read `zeros`."""

    label = "RegisterGemm"

    zeros: Address | None


def emit_shared_memory_gemm(kernel: SharedMemoryGemm, emitter: GpuEmitter) -> None:
    """The next tiles are fetched into registers while the present ones are multiplied out of local memory."""
    builder, tile, left, right, dtype = emitter.builder, Tile(*kernel.tile), kernel.left, kernel.right, kernel.sums
    shape, items = kernel.store.view.shape, tile.down * tile.across
    height, width, pitch = tile.rows * tile.down, tile.columns * tile.across, tile.rows * tile.down + RUN
    rows, columns, terms = product(kernel.rows), shape[-1], emitter.size(kernel.terms)
    grid = (*shape[: kernel.batch], ceil_divide(rows, height), ceil_divide(columns, width))
    *batch, block, panel = emitter.each_group(grid, items)
    me, nothing = builder.local_id(), builder.constant(0, dtype)
    lefts, rights = builder.local_array(dtype, tile.depth * pitch), builder.local_array(dtype, tile.depth * width)
    zero = None if kernel.zero is None else emitter.pointer(kernel.zero).load().to(dtype)

    # Neighbouring work-items fetch along the depth on the left, and along the columns on the right.
    my_term, my_rows = me % tile.depth, [me // tile.depth + row for row in range(0, height, items // tile.depth)]
    my_column, my_terms = me % width, [me // width + term for term in range(0, tile.depth, items // width)]
    starts = [kernel.row_start(emitter, batch, block * height + row) for row in my_rows]
    column_start = emitter.at(right, [*batch, 0, builder.least(panel * width + my_column, emitter.size(columns) - 1)])
    fetched = [builder.variable(nothing) for _ in (*my_rows, *my_terms)]

    def guarded(valid: Value, start: Pointer, offset: Any, stored: DType, origin: Value | None = None) -> Value:
        value = emitter.widened(start + builder.select(valid, builder.value(offset), 0), stored).to(dtype)
        return builder.select(valid, value if origin is None else value - origin, nothing)

    def fetch(first: Any) -> None:
        term = builder.value(first + my_term)
        *taps, channel = emitter.unflatten(term, (*(slide.taps for slide in kernel.slides), left.shape[-1]))
        along, exists = channel * emitter.size(left.strides[-1]), term < terms
        for variable, (start, place) in zip(fetched, starts, strict=False):
            offset, inside = reach(emitter, kernel.slides, place, taps)
            valid = exists if inside is None else exists & inside
            variable.value = guarded(valid, start, offset + along, left.dtype, zero)
        for variable, mine in zip(fetched[len(starts) :], my_terms, strict=True):
            term = builder.value(first + mine)
            variable.value = guarded(term < terms, column_start, term * emitter.size(right.strides[-2]), right.dtype)

    def runs(count: int, item: Any, among: int) -> tuple[list[Any], int]:
        """Where this work-item's runs start in a line of a tile, and their length."""
        run = min(count, RUN)
        return [item * run + start * among for start in range(0, count, run)], run

    def read(line: Pointer, starts: list[Any], run: int) -> list[Value]:
        return [vector.lane(lane) for vector in [(line + start).load(run) for start in starts] for lane in range(run)]

    own_rows = runs(tile.rows, me // tile.across, tile.down)
    own_columns = runs(tile.columns, me % tile.across, tile.across)
    sums = [[builder.variable(nothing) for _ in range(tile.columns)] for _ in range(tile.rows)]
    with builder.when(builder.value(terms) > 0):
        fetch(0)
    with builder.loop(0, terms, tile.depth) as first:
        places = [lefts + my_term * pitch + row for row in my_rows] + [rights + t * width + my_column for t in my_terms]
        for place, variable in zip(places, fetched, strict=True):
            place.store(variable.value)
        builder.barrier()
        fetch(first + tile.depth)
        with builder.loop(0, tile.depth, RUN) as step:
            for term in range(RUN):
                factors = read(rights + (step + term) * width, *own_columns)
                for value, totals in zip(read(lefts + (step + term) * pitch, *own_rows), sums, strict=True):
                    for factor, total in zip(factors, totals, strict=True):
                        total.value = builder.multiply_add(value, factor, total.value)
        builder.barrier()

    def each(origin: Any, starts: list[Any], run: int) -> list[Value]:
        return [builder.value(origin + start + lane) for start in starts for lane in range(run)]

    my_columns = each(panel * width, *own_columns)
    for row, totals in zip(each(block * height, *own_rows), sums, strict=True):
        with builder.when(row < emitter.size(rows)):
            writer = EpilogueWriter(emitter, kernel.store, [*batch, *emitter.unflatten(row, kernel.rows)])
            for column, total in zip(my_columns, totals, strict=True):
                with builder.when(column < emitter.size(columns)):
                    writer.write(column, 1, total.value)


def emit_register_gemm(kernel: RegisterGemm, emitter: GpuEmitter) -> None:
    builder, tile, left, right, dtype = emitter.builder, Tile(*kernel.tile), kernel.left, kernel.right, kernel.sums
    shape, rows, depth = kernel.store.view.shape, product(kernel.rows), left.shape[-1]
    lanes = min(emitter.target.lanes(dtype.itemsize), tile.columns)
    blocks, panels = ceil_divide(rows, tile.rows), right.shape[-3]
    # Work-items run in order, so the side that the inner axis walks is read again and again. Let it be the smaller.
    panels_outside = hint(kernel.terms * shape[-1]) > hint(rows * depth)
    grid = (*shape[: kernel.batch], *((panels, blocks) if panels_outside else (blocks, panels)))
    results = builder.private_array(dtype, tile.rows * tile.columns)
    with emitter.each_unit(grid) as (*batch, outer, inner):
        panel, block = (outer, inner) if panels_outside else (inner, outer)
        starts = [kernel.row_start(emitter, batch, block * tile.rows + row) for row in range(tile.rows)]
        vectors = range(0, tile.columns, lanes)
        sums = [[builder.variable(builder.constant(0, dtype, lanes)) for _ in vectors] for _ in starts]
        with ExitStack() as loops:
            taps = [loops.enter_context(builder.loop(0, slide.taps)) for slide in kernel.slides]
            tap: Any = 0
            for slide, position in zip(kernel.slides, taps, strict=True):
                tap = tap * slide.taps + position
            lines = []
            for start, place in starts:
                offset, inside = reach(emitter, kernel.slides, place, taps)
                if inside is None or kernel.zeros is None:
                    lines.append(start + offset)
                else:
                    lines.append(builder.either(inside, start + offset, emitter.pointer(kernel.zeros)))
            weights = emitter.at(right, [*batch, panel, tap * emitter.size(depth)])
            with builder.loop(0, emitter.size(depth)) as term:
                here = weights + term * tile.columns
                factors = [emitter.widened(here + column, right.dtype, lanes).to(dtype) for column in vectors]
                for line, totals in zip(lines, sums, strict=True):
                    value = builder.spread((line + term * emitter.size(left.strides[-1])).load(), lanes)
                    for factor, total in zip(factors, totals, strict=True):
                        total.value = builder.multiply_add(value, factor, total.value)
        # Through memory, so that the epilogue is compiled once and not for each register.
        for number, total in enumerate(total for totals in sums for total in totals):
            results[number * lanes] = total.value
        first, is_even = panel * tile.columns, panels * tile.columns == shape[-1]
        count = tile.columns if is_even else builder.least(tile.columns, emitter.size(shape[-1]) - first)
        with builder.loop(0, builder.least(tile.rows, emitter.size(rows) - block * tile.rows)) as row:
            writer = EpilogueWriter(
                emitter, kernel.store, [*batch, *emitter.unflatten(block * tile.rows + row, kernel.rows)]
            )
            writer.copy(results + row * tile.columns, first, count)
