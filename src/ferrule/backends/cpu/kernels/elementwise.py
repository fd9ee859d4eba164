"""A formula stored into a view."""

from __future__ import annotations

from ferrule.backends.cpu.emitter import Emitter, Writer, formula_cost, regroup
from ferrule.ir.sizes import ceil_divide, example
from ferrule.lower.steps import Map, Store
from ferrule.lower.views import memory_order

# Elements in a unit of work.
CHUNK = 2048
# Rows in a unit when a row is read across the grain, so that each cache line is used up while it is near.
TRANSPOSE_BLOCK = 64


def emit_map(kernel: Map, k: Emitter) -> None:
    f, view = k.f, kernel.store.view
    order = sorted(memory_order(view.shape, view.strides), key=lambda axis: view.shape[axis] != 1)
    store = Store(kernel.store.epilogue.transposed(order), view.transposed(order))
    (shape,), store, _ = regroup([len(order)], store)
    lanes, cost = k.lanes_for(store.epilogue), formula_cost(store.epilogue)
    unroll = 2 if cost < 8 else 1
    *outer, width = shape
    across = len(shape) > 1 and any(load.strides[-2] == 1 != load.strides[-1] != 0 for load in store.epilogue.loads)
    span = TRANSPOSE_BLOCK if across else CHUNK
    if isinstance(width, int) and width <= span:
        span = width
    height = max(CHUNK // min(span, max(example(width), 1)), 1) if outer else 1
    grid = (*outer[:-1], ceil_divide(outer[-1], height) if outer else 1, ceil_divide(width, span))
    work = cost * min(height, example(outer[-1]) if outer else 1) * ceil_divide(min(span, example(width)), lanes)
    with k.each_unit(grid, work) as (*position, block, piece):
        first, start = block * height, piece * span
        rows = k.size(outer[-1]) if outer else 1
        with f.loop(first, f.least(first + height, rows)) as row:
            writer = Writer(k, store, [*position, row] if outer else [])
            even = isinstance(width, int) and width % span == 0
            count = span if even else f.least(span, k.size(width) - start)
            k.each_vector(count, lanes, lambda column, n: writer.write(start + column, n), unroll)
