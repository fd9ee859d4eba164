"""Top-k and argsort along the last axis, by a binary heap of indices in scratch memory.

for each row (parallel):
    copy the row to scratch, and make a heap of the first k indices
    for each later element: if it beats the heap's worst, replace that
    pop the heap into the result, from the last place to the first
"""

from __future__ import annotations

from typing import Any

from ferrule.codegen.emitter import Emitter
from ferrule.codegen.formulas import EpilogueWriter, RowEvaluator
from ferrule.ir.types import INT64
from ferrule.llvm.builder import Value
from ferrule.lower.kernels import TopK


def emit_top_k(kernel: TopK, emitter: Emitter) -> None:
    """A heap holds the best so far with the worst on top, so a few of many cost little more than one pass."""
    builder, source = emitter.builder, kernel.source
    *rows, width = source.shape
    wanted = emitter.size(kernel.store.view.shape[-1])
    keys, heap = emitter.scratch(source.dtype, width), emitter.scratch(INT64, width)

    def is_after(a: Value, b: Value) -> Value:
        x, y = (keys[b], keys[a]) if kernel.descending else (keys[a], keys[b])
        x_nan, y_nan = x.differs(x), y.differs(y)
        return (x > y) | (x_nan & ~y_nan) | ((x.equals(y) | (x_nan & y_nan)) & (a > b))

    def sink(item: Any, start: Any, count: Any) -> None:
        hole = builder.variable(start)
        with builder.forever() as loop:
            left = hole.value * 2 + 1
            builder.leave(loop, left >= count)
            right = builder.least(left + 1, count - 1)
            child = builder.select(is_after(heap[right], heap[left]), right, left)
            builder.leave(loop, ~is_after(heap[child], builder.value(item)))
            heap[hole.value], hole.value = heap[child], child
        heap[hole.value] = item

    with emitter.each_unit(tuple(rows), 20 * width + 5) as position:
        builder.finish(0, builder.value(wanted).equals(0))
        row, writer = RowEvaluator(emitter, source, position), EpilogueWriter(emitter, kernel.store, position)
        with builder.loop(0, emitter.size(width)) as index:
            keys[index] = row.compute(index, 1)
        with builder.loop(0, wanted) as back:
            sink(wanted - 1 - back, wanted - 1 - back, wanted)
        with builder.loop(wanted, emitter.size(width)) as index, builder.when(is_after(heap[0], builder.value(index))):
            sink(index, 0, wanted)
        with builder.loop(0, wanted) as back:
            writer.write(last := wanted - 1 - back, 1, heap[0])
            sink(heap[last], 0, last)
