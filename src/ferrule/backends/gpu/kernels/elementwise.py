"""A formula stored into a view, or merged into it at computed places."""

from __future__ import annotations

from typing import Any

from ferrule.backends.cpu import scalar
from ferrule.backends.cpu.emitter import Row, regroup
from ferrule.backends.cpu.kernels import elementwise
from ferrule.backends.cpu.kernels.ordered import Scattering
from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.ir.sizes import ceil_divide, product
from ferrule.lower.steps import Map, Store
from ferrule.lower.views import memory_order


def emit_map(kernel: Map, k: GpuEmitter) -> None:
    """On a GPU, neighbouring work-items write neighbouring elements."""
    if k.target.is_processor:
        elementwise.emit_map(kernel, k)
        return
    view = kernel.store.view
    order = memory_order(view.shape, view.strides)
    (shape,), store, _ = regroup([len(order)], Store(kernel.store.epilogue.transposed(order), view.transposed(order)))
    with k.each_unit(shape) as position:
        k.write(store, position)


def emit_scattering(kernel: Scattering, k: GpuEmitter) -> None:
    """Two updates may meet at one place, but only in one column. So columns are shared out, and rows go in order."""
    f, view = k.f, kernel.store.view
    *rows, width = kernel.updates.shape
    lanes = k.lanes_for(kernel.updates) if kernel.contiguous else 1
    span = 16 * lanes if k.target.is_processor else 1
    grid = (ceil_divide(width, span) if kernel.contiguous else 1,)
    with k.each_unit(grid) as (piece,), f.loop(0, k.size(product(rows))) as row:
        position, first = k.unflatten(row, tuple(rows)), piece * span
        updates, offsets = Row(k, kernel.updates, position), Row(k, kernel.offsets, position)

        def merge(column: Any, count: int) -> None:
            place = k.pointer(view.address) + offsets.compute(first + column, 1)
            value = updates.compute(first + column, count)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, k.widened(place, view.dtype, count), value)
            place.store(scalar.to_memory(value, view.dtype))

        if kernel.contiguous:
            k.each_vector(1 if span == 1 else f.least(span, k.size(width) - first), lanes, merge)
        else:
            with f.loop(0, k.size(width)) as column:
                merge(column, 1)
