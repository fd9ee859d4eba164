"""The elementwise kernel: a formula stored into a view. Axes are merged and ordered as the destination lies.

    for each block of rows and run of columns, about `CHUNK` elements together (parallel):
        for each row, and each vector along it: evaluate and store

A plain copy between layouts uses the shuffles of `layout_copy` where they pay.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.backends.cpu.kernels.pointwise.layout_copy import CopyBlock, choose_copy_block
from ferrule.codegen.formulas import EpilogueWriter, formula_cost
from ferrule.codegen.loops import CHUNK, in_memory_order
from ferrule.ir import Shape
from ferrule.ir.sizes import ceil_divide, hint
from ferrule.ir.types import SHORT_FLOATS
from ferrule.lower.steps import Pointwise
from ferrule.lower.views import inverse, memory_order, permuted

# Rows in a unit when an input is transposed, so that each of its cache lines is used up before it is evicted.
TRANSPOSE_BLOCK = 64


def emit_pointwise(kernel: Pointwise, emitter: CpuEmitter) -> None:
    store = in_memory_order(kernel.store)
    shape, source = store.view.shape, store.copied
    if source is not None and (copy_block := choose_copy_block(source, store.view, emitter.target.vector_bytes)):
        return _emit_copy(copy_block, emitter)
    lanes, cost = emitter.lanes_for(store.epilogue), formula_cost(store.epilogue)
    is_transposed = len(shape) > 1 and any(
        load.strides[-2] == 1 != load.strides[-1] != 0 for load in store.epilogue.loads
    )
    with _each_run(emitter, shape, TRANSPOSE_BLOCK if is_transposed else CHUNK, CHUNK, lanes, cost) as (
        position,
        start,
        count,
    ):
        if source is not None and source.dtype in SHORT_FLOATS:  # Widening them would change the bits of a NaN.
            with emitter.builder.loop(start, start + count) as column:
                emitter.at(store.view, [*position, column]).store(emitter.at(source, [*position, column]).load())
        else:
            writer = EpilogueWriter(emitter, store, position)
            writer.row.hoist()
            emitter.each_vector(count, lanes, lambda column, n: writer.write(start + column, n), 2 if cost < 8 else 1)


def _emit_copy(copy_block: CopyBlock, emitter: CpuEmitter) -> None:
    source, short = copy_block.source, copy_block.short
    # The source is read from end to end, since only loads are waited for.
    outer = [axis for axis in memory_order(source.shape, source.strides) if axis not in copy_block.axes]
    shape, back = permuted(source.shape, [*outer, copy_block.long]), inverse([*outer, *copy_block.axes])
    chunk = (
        ceil_divide(4 * CHUNK // source.dtype.itemsize, copy_block.steps * copy_block.elements_in_a_step)
        * copy_block.steps
    )
    with _each_run(emitter, shape, chunk, chunk, copy_block.steps, copy_block.moves.cost) as (position, start, count):

        def copy(column: Any, steps: int) -> None:
            place = [*position, start + column, *[0] * len(short)]
            replace(copy_block, steps=steps).emit(emitter, [place[axis] for axis in back])

        emitter.each_vector(count, copy_block.steps, copy)


@contextmanager
def _each_run(
    emitter: CpuEmitter, shape: Shape, span: int, chunk: int, lanes: int, cost: int
) -> Iterator[tuple[list[Any], Any, Any]]:
    """Loop over runs of at most `span` along the last axis, about `chunk` elements to a unit.

    Yields the position on the other axes, and the run's start and length. `cost` is for `lanes` elements.
    """
    builder, (*outer, width) = emitter.builder, shape
    if isinstance(width, int) and width <= span:
        span = width
    height = max(chunk // min(span, max(hint(width), 1)), 1) if outer else 1
    grid = (*outer[:-1], ceil_divide(outer[-1], height) if outer else 1, ceil_divide(width, span))
    work = cost * min(height, hint(outer[-1]) if outer else 1) * ceil_divide(min(span, hint(width)), lanes)
    with emitter.each_unit(grid, work) as (*position, block, piece):
        first, start = block * height, piece * span
        rows = emitter.size(outer[-1]) if outer else 1
        with builder.loop(first, builder.least(first + height, rows)) as row:
            even = isinstance(width, int) and width % span == 0
            yield (
                [*position, row] if outer else [],
                start,
                span if even else builder.least(span, emitter.size(width) - start),
            )
