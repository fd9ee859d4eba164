"""Scatter, in place in a copy of the original tensor.

for each position on the axes whose updates cannot meet (parallel):
    for each other row of updates, in order, and each vector of it:
        result[offset] = combine(result[offset], update), lane by lane unless the offsets are contiguous
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from ferrule.backends.cpu.emitter import CpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import RowEvaluator
from ferrule.ir.sizes import ceil_divide, product
from ferrule.llvm.builder import Value
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel

# The last axis is shared among threads in spans of this many elements.
SPAN = 32


@dataclass(frozen=True)
class ScatterKernel(InPlaceKernel):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`."""

    label = "ScatterKernel"

    updates: Formula
    offsets: Formula
    combine: str
    # Whether offsets rise by one along the last axis.
    contiguous: bool
    # Updates that differ on one of these axes go to different places.
    apart: tuple[int, ...] = ()


def emit_scatter(kernel: ScatterKernel, emitter: CpuEmitter) -> None:
    builder, view, lanes = emitter.builder, kernel.store.view, emitter.lanes_for(kernel.updates)
    *rows, width = kernel.updates.shape
    span = SPAN if len(rows) in kernel.apart else width
    grid = (
        *(size if axis in kernel.apart else 1 for axis, size in enumerate(rows)),
        ceil_divide(width, SPAN) if len(rows) in kernel.apart else 1,
    )
    cost = 4 * span * product(size for axis, size in enumerate(rows) if axis not in kernel.apart)
    with emitter.each_unit(grid, cost) as (*position, part), ExitStack() as loops:
        for axis in (axis for axis in range(len(rows)) if axis not in kernel.apart):
            position[axis] = loops.enter_context(builder.loop(0, emitter.size(rows[axis])))
        updates, offsets = (RowEvaluator(emitter, formula, position) for formula in (kernel.updates, kernel.offsets))

        def merge(offset: Value, value: Value) -> None:
            place = emitter.pointer(view.address) + offset
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, scalar.from_memory(place.load(value.lanes), view.dtype), value)
            place.store(scalar.to_memory(value, view.dtype))

        def merge_vector(column: Any, count: int) -> None:
            value = updates.compute(column := column + part * SPAN, count)
            if kernel.contiguous or count == 1:
                return merge(offsets.compute(column, 1), value)
            found = offsets.compute(column, count)
            is_scattered = builder.any(found.differs(found.lane(0) + builder.ramp(count)))
            with builder.when(~is_scattered):
                merge(found.lane(0), value)
            with builder.when(is_scattered):
                for lane in range(count):
                    merge(found.lane(lane), value.lane(lane))

        total = emitter.size(width)
        emitter.each_vector(
            builder.least(SPAN, total - part * SPAN) if len(rows) in kernel.apart else total, lanes, merge_vector
        )
