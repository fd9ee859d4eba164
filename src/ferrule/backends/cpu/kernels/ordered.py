"""Kernels in which the order of elements matters: running totals, sorting and scattering."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import Emitter, EpilogueWriter, RowEvaluator, regroup
from ferrule.codegen import scalar
from ferrule.ir.sizes import product
from ferrule.ir.types import INT64
from ferrule.llvm.builder import Value
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel, Kernel
from ferrule.ops.reduction import neutral


@dataclass(frozen=True)
class PrefixScan(Kernel):
    """Along the last axis."""

    source: Formula
    combine: str


@dataclass(frozen=True)
class TopK(Kernel):
    """The positions of the first elements in sorted order along the last axis: as many as the store has room for."""

    source: Formula
    descending: bool


@dataclass(frozen=True)
class ScatterKernel(InPlaceKernel):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`."""

    updates: Formula
    offsets: Formula
    combine: str
    # Whether offsets rise by one along the last axis, so that it can be done in vectors.
    contiguous: bool


def emit_prefix_scan(kernel: PrefixScan, emitter: Emitter) -> None:
    f, dtype = emitter.f, kernel.source.dtype
    (rows, (width,)), store, (source,) = regroup([len(kernel.source.shape) - 1, 1], kernel.store, kernel.source)
    with emitter.each_unit(rows, 4 * width + 5) as position:
        row, writer = RowEvaluator(emitter, source, position), EpilogueWriter(emitter, store, position)
        total = f.variable(f.constant(neutral(kernel.combine, dtype), dtype))
        with f.loop(0, emitter.size(width)) as index:
            total.value = scalar.compute(kernel.combine, total.value, row.compute(index, 1))
            writer.write(index, 1, total.value)


def emit_top_k(kernel: TopK, emitter: Emitter) -> None:
    """A heap holds the best so far with the worst on top, so a few of many cost little more than one pass."""
    f, source = emitter.f, kernel.source
    *rows, width = source.shape
    wanted = emitter.size(kernel.store.view.shape[-1])
    keys, heap = emitter.scratch(source.dtype, width), emitter.scratch(INT64, width)

    def is_after(a: Value, b: Value) -> Value:
        x, y = (keys[b], keys[a]) if kernel.descending else (keys[a], keys[b])
        x_nan, y_nan = x.differs(x), y.differs(y)
        return (x > y) | (x_nan & ~y_nan) | ((x.equals(y) | (x_nan & y_nan)) & (a > b))

    def sink(item: Any, start: Any, count: Any) -> None:
        hole = f.variable(start)
        with f.forever() as loop:
            left = hole.value * 2 + 1
            f.leave(loop, left >= count)
            right = f.least(left + 1, count - 1)
            child = f.select(is_after(heap[right], heap[left]), right, left)
            f.leave(loop, ~is_after(heap[child], f.value(item)))
            heap[hole.value], hole.value = heap[child], child
        heap[hole.value] = item

    with emitter.each_unit(tuple(rows), 20 * width + 5) as position:
        f.finish(0, f.value(wanted).equals(0))
        row, writer = RowEvaluator(emitter, source, position), EpilogueWriter(emitter, kernel.store, position)
        with f.loop(0, emitter.size(width)) as index:
            keys[index] = row.compute(index, 1)
        with f.loop(0, wanted) as back:
            sink(wanted - 1 - back, wanted - 1 - back, wanted)
        with f.loop(wanted, emitter.size(width)) as index, f.when(is_after(heap[0], f.value(index))):
            sink(index, 0, wanted)
        with f.loop(0, wanted) as back:
            writer.write(last := wanted - 1 - back, 1, heap[0])
            sink(heap[last], 0, last)


def emit_scatter(kernel: ScatterKernel, emitter: Emitter) -> None:
    """One unit, since two updates may meet at one place."""
    f, view = emitter.f, kernel.store.view
    *rows, width = kernel.updates.shape
    with emitter.each_unit((), 1), f.loop(0, emitter.size(product(rows))) as flat:
        position = emitter.unflatten(flat, tuple(rows))
        updates, offsets = (
            RowEvaluator(emitter, kernel.updates, position),
            RowEvaluator(emitter, kernel.offsets, position),
        )

        def merge(column: Any, lanes: int) -> None:
            place, value = emitter.pointer(view.address) + offsets.compute(column, 1), updates.compute(column, lanes)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, scalar.from_memory(place.load(lanes), view.dtype), value)
            place.store(scalar.to_memory(value, view.dtype))

        emitter.each_vector(emitter.size(width), emitter.lanes_for(kernel.updates) if kernel.contiguous else 1, merge)
