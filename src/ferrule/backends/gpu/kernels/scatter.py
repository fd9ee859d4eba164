"""Scatter without atomics, in place in a copy of the original tensor.

for each position on the axes along which updates cannot collide (one work-item):
    for each position on the other axes, in order:
        result[offset] = combine(result[offset], update)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ferrule.backends.gpu.emitter import GpuEmitter
from ferrule.codegen import scalar
from ferrule.codegen.formulas import RowEvaluator
from ferrule.ir.sizes import ceil_divide, product
from ferrule.lower.formula import Formula
from ferrule.lower.steps import InPlaceKernel


@dataclass(frozen=True)
class ScatterKernel(InPlaceKernel):
    """Merges each of `updates` into the store's buffer at the matching one of `offsets`.

    Updates that differ on one of the first `apart` axes never collide. The others go in row-major order.
    """

    label = "ScatterKernel"

    updates: Formula
    offsets: Formula
    combine: str
    apart: int
    # Whether offsets rise by one along the last of those axes, so that it can be done in vectors.
    contiguous: bool


def emit_scatter(kernel: ScatterKernel, emitter: GpuEmitter) -> None:
    builder, view, shape, apart = emitter.builder, kernel.store.view, kernel.updates.shape, kernel.apart
    (*outer, width), ordered = shape[:apart], shape[apart:]
    order = (*range(apart - 1), *range(apart, len(shape)), apart - 1)
    lanes = emitter.lanes_for(kernel.updates) if kernel.contiguous else 1
    span = 1 if lanes == 1 else 16 * lanes
    with (
        emitter.each_unit((*outer, ceil_divide(width, span))) as (*position, piece),
        builder.loop(0, emitter.size(product(ordered))) as number,
    ):
        position, first = [*position, *emitter.unflatten(number, ordered)], piece * span
        updates, offsets = (
            RowEvaluator(emitter, formula.transposed(order), position) for formula in (kernel.updates, kernel.offsets)
        )

        def merge(column: Any, count: int) -> None:
            place = emitter.pointer(view.address) + offsets.compute(first + column, 1)
            value = updates.compute(first + column, count)
            if kernel.combine != "replace":
                value = scalar.compute(kernel.combine, emitter.widened(place, view.dtype, count), value)
            place.store(scalar.to_memory(value, view.dtype))

        emitter.each_vector(1 if span == 1 else builder.least(span, emitter.size(width) - first), lanes, merge)
